#include <immintrin.h>

#include <cstring>

#include "loop_args.h"

namespace kvguard {
namespace {

constexpr int kBytes = 32;
typedef uint64_t Lanes __attribute__((vector_size(kBytes)));

inline Lanes multiply(Lanes a, Lanes b) { return (Lanes)_mm256_mul_epu32((__m256i)a, (__m256i)b); }

inline Lanes load_partial(const uint8_t* at, size_t bytes) {
    if (bytes % 4 == 0) {
        const __m256i words = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
        return (Lanes)_mm256_maskload_epi32((const int*)at,
                                            _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes), words));
    }
    Lanes lanes{};
    std::memcpy(&lanes, at, bytes);
    return lanes;
}

inline __m128i piece(const void* at) { return _mm_loadu_si128((const __m128i*)at); }

inline Lanes load_pieces(const uint8_t* base, const int64_t* offsets, size_t step) {
    return (Lanes)_mm256_set_m128i(piece(base + offsets[step]), piece(base + offsets[0]));
}

inline Lanes repeat_piece(const void* at) { return (Lanes)_mm256_broadcastsi128_si256(piece(at)); }

template <int Unit>
inline void zip(Lanes first, Lanes second, Lanes* out) {
    const __m256i a = (__m256i)first, b = (__m256i)second;
    out[0] = (Lanes)(Unit == 1   ? _mm256_unpacklo_epi8(a, b)
                     : Unit == 2 ? _mm256_unpacklo_epi16(a, b)
                                 : _mm256_unpacklo_epi32(a, b));
    out[1] = (Lanes)(Unit == 1   ? _mm256_unpackhi_epi8(a, b)
                     : Unit == 2 ? _mm256_unpackhi_epi16(a, b)
                                 : _mm256_unpackhi_epi32(a, b));
}

inline void sum_each(const Lanes* sums, void* out) {
    const auto pair = [](Lanes a, Lanes b) {
        return _mm256_add_epi64(_mm256_unpacklo_epi64((__m256i)a, (__m256i)b),
                                _mm256_unpackhi_epi64((__m256i)a, (__m256i)b));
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

const kvguard::Isa kvguard::kAvx2 = {"avx2", 4, pass_one, drain, plain_read, kEngineLoops};
