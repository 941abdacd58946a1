// A norm makes three loops over a row: the residual add, the sum of squares and the scaling.
#pragma once

#include "number_formats.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace kvguard {
namespace {

// The partial sums fill several vectors. Every instruction set keeps as many, so that all round alike.
constexpr int kPartials = 64;

// Widest<T> is a format whose "element" is a vector, where the compiler would not find the instructions.
template <class T>
struct Widest : T {};

#ifdef __F16C__
template <>
struct Widest<F16> {
    using Bits = __m128i_u;
    static __m256 load(Bits bits) { return _mm256_cvtph_ps(bits); }
    static Bits store(__m256 values) { return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
    static __m256 rounded(__m256 values) { return load(store(values)); }
};
#endif

template <class T>
constexpr int kAtOnce = sizeof(typename Widest<T>::Bits) / sizeof(typename T::Bits);

// Calls `loop(format, first, stop)`, with indices counted in that format's elements.
template <class T, class Loop>
inline void over_row(int64_t width, Loop loop) {
    loop(Widest<T>{}, 0, width / kAtOnce<T>);
    loop(T{}, width / kAtOnce<T> * kAtOnce<T>, width);
}

template <class T>
inline void add_to(void* sum, const void* x, int64_t width) {
    over_row<T>(width, [=](auto format, int64_t first, int64_t stop) {
        using F = decltype(format);
        typename F::Bits *to = (typename F::Bits*)sum, *from = (typename F::Bits*)x;
        for (int64_t i = first; i < stop; ++i) to[i] = F::store(F::load(from[i]) + F::load(to[i]));
    });
}

template <class T>
inline float sum_of_squares(const typename T::Bits* x, int64_t width) {
    using F = Widest<T>;
    decltype(F::load(typename F::Bits{})) wide[kPartials / kAtOnce<T>] = {};
    int64_t at = 0;
    for (; at + kPartials <= width; at += kPartials)
        for (int i = 0; i < kPartials / kAtOnce<T>; ++i) {
            const auto value = F::load(((const typename F::Bits*)(x + at))[i]);
            wide[i] += value * value;
        }
    float sums[kPartials];
    std::memcpy(sums, wide, sizeof sums);
    for (int i = 0; at + i < width; ++i) sums[i] += T::load(x[at + i]) * T::load(x[at + i]);
#pragma GCC unroll 6
    for (int half = kPartials / 2; half; half /= 2)
        for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    return sums[0];
}

template <class T>
inline void scale_to(void* y, const void* x, float factor, const void* weight, int64_t width) {
    over_row<T>(width, [=](auto format, int64_t first, int64_t stop) {
        using F = decltype(format);
        typename F::Bits *to = (typename F::Bits*)y, *from = (typename F::Bits*)x,
                         *by = (typename F::Bits*)weight;
        for (int64_t i = first; i < stop; ++i)
            to[i] = F::store(F::rounded(F::load(from[i]) * factor) * F::load(by[i]));
    });
}

}  // namespace
}  // namespace kvguard
