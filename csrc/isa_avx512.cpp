#include <immintrin.h>

#include "loop_args.h"

namespace kvguard {
namespace {

constexpr int kBytes = 64;
typedef uint64_t Lanes __attribute__((vector_size(kBytes)));

inline Lanes multiply(Lanes a, Lanes b) { return (Lanes)_mm512_mul_epu32((__m512i)a, (__m512i)b); }

inline Lanes load_partial(const uint8_t* at, size_t bytes) {
    return (Lanes)_mm512_maskz_loadu_epi8((1ull << bytes) - 1, at);
}

inline __m128i piece(const void* at) { return _mm_loadu_si128((const __m128i*)at); }

inline Lanes load_pieces(const uint8_t* base, const int64_t* offsets, size_t step) {
    __m512i pieces = _mm512_broadcast_i32x4(piece(base + offsets[0]));
    pieces = _mm512_mask_broadcast_i32x4(pieces, 0x00F0, piece(base + offsets[step]));
    pieces = _mm512_mask_broadcast_i32x4(pieces, 0x0F00, piece(base + offsets[2 * step]));
    return (Lanes)_mm512_mask_broadcast_i32x4(pieces, 0xF000, piece(base + offsets[3 * step]));
}

inline Lanes repeat_piece(const void* at) { return (Lanes)_mm512_broadcast_i32x4(piece(at)); }

template <int Unit>
inline void zip(Lanes first, Lanes second, Lanes* out) {
    const __m512i a = (__m512i)first, b = (__m512i)second;
    out[0] = (Lanes)(Unit == 1   ? _mm512_unpacklo_epi8(a, b)
                     : Unit == 2 ? _mm512_unpacklo_epi16(a, b)
                                 : _mm512_unpacklo_epi32(a, b));
    out[1] = (Lanes)(Unit == 1   ? _mm512_unpackhi_epi8(a, b)
                     : Unit == 2 ? _mm512_unpackhi_epi16(a, b)
                                 : _mm512_unpackhi_epi32(a, b));
}

inline void sum_each(const Lanes* sums, void* out) {
    const auto pair = [](Lanes a, Lanes b) {
        const __m512i sum = _mm512_add_epi64(_mm512_unpacklo_epi64((__m512i)a, (__m512i)b),
                                             _mm512_unpackhi_epi64((__m512i)a, (__m512i)b));
        return _mm256_add_epi64(_mm512_castsi512_si256(sum), _mm512_extracti64x4_epi64(sum, 1));
    };
    const __m256i low = pair(sums[0], sums[1]), high = pair(sums[2], sums[3]);
    const __m256i each =
        _mm256_add_epi64(_mm256_permute2x128_si256(low, high, 0x21), _mm256_blend_epi32(low, high, 0xF0));
    _mm256_storeu_si256((__m256i*)out, each);
}

}  // namespace
}  // namespace kvguard

#include "engine/loops.h"
#include "pass_one.h"
#include "plain_read.h"

const kvguard::Isa kvguard::kAvx512 = {"avx512", 8, pass_one, drain, plain_read, kEngineLoops};
