// The benchmark's baseline loads every byte once and does nothing with it but XOR.
#pragma once

#include "vector.h"

namespace kvguard {
namespace {

template <int S, bool Prefetch>
Lanes read_side_by_side(const uint64_t* addresses, const uint64_t* next, size_t bytes) {
    const size_t distance = bytes < kPrefetchBytes ? bytes : kPrefetchBytes;
    Lanes seen[S] = {};
    for (size_t at = 0; at < bytes; at += kLineBytes) {
        for (int s = 0; s < S; ++s) {
            if (Prefetch) {
                const uint64_t ahead = at + distance < bytes ? addresses[s] : next[s] - bytes;
                prefetch_l2(ahead + at + distance);
            }
            for (int i = 0; i < kLineBytes; i += kBytes)
                seen[s] ^= load<Lanes>((const void*)(addresses[s] + at + i));
        }
    }
    for (int s = 1; s < S; ++s) seen[0] ^= seen[s];
    return seen[0];
}

template <int S, bool Prefetch>
uint64_t read_runs(const ReadArgs& read) {
    Lanes seen{};
    const uint64_t *at = read.addresses, *end = at + read.count;
    for (; end - at >= S; at += S)
        seen ^= read_side_by_side<S, Prefetch>(at, end - at >= 2 * S ? at + S : at, read.bytes);
    for (; at < end; ++at) seen ^= read_side_by_side<1, false>(at, at, read.bytes);
    uint64_t folded = 0;
    for (int i = 0; i < kBytes / 8; ++i) folded ^= seen[i];
    return folded;
}

uint64_t plain_read(const ReadArgs& read) {
    if (read.streams == 8) return read.prefetch ? read_runs<8, true>(read) : read_runs<8, false>(read);
    if (read.streams == 4) return read.prefetch ? read_runs<4, true>(read) : read_runs<4, false>(read);
    return read.prefetch ? read_runs<1, true>(read) : read_runs<1, false>(read);
}

}  // namespace
}  // namespace kvguard
