// These use no intrinsics, so the compiler builds them for the baseline instruction set.
// This file also says what each operation means.
#include <cstring>

#include "loop_args.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the digest reads rows as little-endian words");

namespace kvguard {
namespace {

constexpr int kBytes = kPieceBytes;
typedef uint64_t Lanes __attribute__((vector_size(kBytes)));

// Returns the full product of the low halves of each lane.
inline Lanes multiply(Lanes a, Lanes b) {
    return Lanes{(a[0] & 0xFFFFFFFF) * (b[0] & 0xFFFFFFFF), (a[1] & 0xFFFFFFFF) * (b[1] & 0xFFFFFFFF)};
}

// Reads nothing past `bytes`, and pads with zeros.
inline Lanes load_partial(const void* at, size_t bytes) {
    Lanes lanes{};
    std::memcpy(&lanes, at, bytes);
    return lanes;
}

// Piece i of the vector comes from base + offsets[i * step].
inline Lanes load_pieces(const uint8_t* base, const int64_t* offsets, size_t) {
    return load_partial(base + offsets[0], kPieceBytes);
}

inline Lanes repeat_piece(const void* at) { return load_partial(at, kPieceBytes); }

// Interleaves the two vectors' units within each piece. Low halves go to out[0], high halves to out[1].
template <int Unit>
inline void zip(Lanes first, Lanes second, Lanes* out) {
    for (int at = 0; at < kPieceBytes; at += Unit) {
        std::memcpy((char*)out + 2 * at, (const char*)&first + at, Unit);
        std::memcpy((char*)out + 2 * at + Unit, (const char*)&second + at, Unit);
    }
}

// Writes the sum of the lanes of each of four vectors.
inline void sum_each(const Lanes* sums, void* out) {
    uint64_t each[4];
    for (int s = 0; s < 4; ++s) each[s] = sums[s][0] + sums[s][1];
    std::memcpy(out, each, sizeof each);
}

}  // namespace
}  // namespace kvguard

#include "engine/loops.h"
#include "pass_one.h"
#include "plain_read.h"

const kvguard::Isa kvguard::kPortable = {"portable", 4, pass_one, drain, plain_read, kEngineLoops};
