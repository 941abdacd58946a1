#include <arm_neon.h>

#include <cstring>

#include "loop_args.h"

namespace kvguard {
namespace {

constexpr int kBytes = 16;
typedef uint64_t Lanes __attribute__((vector_size(kBytes)));

inline Lanes multiply(Lanes a, Lanes b) {
    return (Lanes)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}

inline Lanes load_partial(const uint8_t* at, size_t bytes) {
    Lanes lanes{};
    std::memcpy(&lanes, at, bytes);
    return lanes;
}

inline Lanes repeat_piece(const void* at) { return (Lanes)vld1q_u8((const uint8_t*)at); }

inline Lanes load_pieces(const uint8_t* base, const int64_t* offsets, size_t) {
    return repeat_piece(base + offsets[0]);
}

template <int Unit>
inline void zip(Lanes a, Lanes b, Lanes* out) {
    if constexpr (Unit == 1) {
        out[0] = (Lanes)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b);
        out[1] = (Lanes)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b);
    } else if constexpr (Unit == 2) {
        out[0] = (Lanes)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
        out[1] = (Lanes)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
    } else {
        out[0] = (Lanes)vzip1q_u32((uint32x4_t)a, (uint32x4_t)b);
        out[1] = (Lanes)vzip2q_u32((uint32x4_t)a, (uint32x4_t)b);
    }
}

inline void sum_each(const Lanes* sums, void* out) {
    for (int s = 0; s < 4; s += 2)
        vst1q_u64((uint64_t*)out + s, vpaddq_u64((uint64x2_t)sums[s], (uint64x2_t)sums[s + 1]));
}

}  // namespace
}  // namespace kvguard

#define KVGUARD_NEON

#include "engine/loops.h"
#include "pass_one.h"
#include "plain_read.h"

const kvguard::Isa kvguard::kNeon = {"neon", 4, pass_one, drain, plain_read, kEngineLoops};
