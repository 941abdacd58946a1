// The vector vocabulary of the loops. The including file has defined, for its instruction set:
// kBytes, Lanes, multiply, load_partial, load_pieces, repeat_piece, zip and sum_each.
#pragma once

#include <cstring>

#include "walk.h"

#define KVGUARD_INLINE inline __attribute__((always_inline))

namespace kvguard {
namespace {

template <class Element, int Bytes>
struct VectorOf {
    typedef Element Type __attribute__((vector_size(Bytes)));
};

template <class Element, int Bytes = kBytes>
using Vector = typename VectorOf<Element, Bytes>::Type;

using Words = Vector<uint32_t>;
using Quad = Vector<uint64_t, 8 * kStreams>;  // one 64-bit value per stream
using QuadWords = Vector<uint32_t, 8 * kStreams>;

template <class T>
KVGUARD_INLINE T load(const void* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

template <class T>
KVGUARD_INLINE void store(void* at, T value) {
    std::memcpy(at, &value, sizeof value);
}

// Ones in the first `count` lanes.
KVGUARD_INLINE Lanes first_lanes(size_t count) {
    static constexpr uint64_t kEdge[16] = {~0ull, ~0ull, ~0ull, ~0ull, ~0ull, ~0ull, ~0ull, ~0ull};
    return load<Lanes>(kEdge + 8 - count);
}

KVGUARD_INLINE bool any(Lanes lanes) {
    uint64_t bits = 0;
    for (int i = 0; i < kBytes / 8; ++i) bits |= lanes[i];
    return bits != 0;
}

}  // namespace
}  // namespace kvguard
