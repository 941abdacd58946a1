// Converts number formats in branch-free arithmetic, so that the compiler vectorises the loops that do so.
#pragma once

#include <cstring>

#include "calls.h"

namespace kvguard {
namespace {

template <class To, class From>
inline To bits_as(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

// These replace std::min and std::max, of which the linker would keep one instruction set's copy for all.
template <class T>
inline T smaller(T a, T b) {
    return b < a ? b : a;
}
template <class T>
inline T larger(T a, T b) {
    return a < b ? b : a;
}

constexpr int32_t kFloatInf = 0x7F800000;

// Returns the nearest value's code, ties to even, in a format with these mantissa bits and least exponent.
// Adding a power of two whose last place is the format's step leaves the count of steps in the low bits.
template <int Mantissa, int LeastExponent>
inline int32_t nearest_code(int32_t magnitude) {
    constexpr int32_t least = (127 + LeastExponent) << 23;
    const int32_t exponent = larger(magnitude & kFloatInf, least), power = exponent + ((23 - Mantissa) << 23);
    const int32_t steps = bits_as<int32_t>(bits_as<float>(magnitude) + bits_as<float>(power)) - power;
    return steps + ((exponent - least) >> (23 - Mantissa));
}

// Saturates at `Most`, which is given as the bits of a float.
template <int Bits, int Mantissa, int LeastExponent, int32_t Most, int32_t Nan>
inline int32_t encode(float value) {
    const uint32_t bits = bits_as<uint32_t>(value);
    const int32_t magnitude = bits & 0x7FFFFFFF, sign = (bits >> 31) << (Bits - 1);
    const int32_t code = nearest_code<Mantissa, LeastExponent>(smaller(magnitude, Most));
    return (magnitude > kFloatInf ? Nan : code) | sign;
}

// Returns the value of a code that has no sign and is finite.
template <int Mantissa, int LeastExponent>
inline float decode(int32_t code) {
    constexpr int32_t least = (127 + LeastExponent) << 23;
    const int32_t bits = (code << (23 - Mantissa)) + least;
    return code >> Mantissa ? bits_as<float>(bits - (1 << 23)) : bits_as<float>(bits) - bits_as<float>(least);
}

inline uint8_t to_e4m3(float value) { return encode<8, 3, -6, 0x43E00000, 0x7F>(value); }
inline uint8_t to_e2m1(float value) { return encode<4, 1, 0, 0x40C00000, 7>(value); }

// The value must be from -127 to 127.
inline uint8_t to_int8(float value) { return value == value ? bits_as<uint32_t>(value + 0x1.8p23f) : 0; }

struct F32 {
    using Bits = int32_t;
    static constexpr Bits kMagnitude = 0x7FFFFFFF, kInf = kFloatInf;
    static float load(Bits bits) { return bits_as<float>(bits); }
    static Bits store(float value) { return bits_as<Bits>(value); }
    static float rounded(float value) { return value; }
};

struct F16 {
    using Bits = int16_t;
    static constexpr Bits kMagnitude = 0x7FFF, kInf = 0x7C00;
    static float load(Bits bits) {
        const int32_t magnitude = bits & kMagnitude, finite = bits_as<int32_t>(decode<10, -14>(magnitude));
        return bits_as<float>((magnitude >= kInf ? finite | kFloatInf : finite) | (bits & INT32_MIN));
    }
    static Bits store(float value) { return encode<16, 10, -14, 0x47800000, 0x7E00>(value); }
    static float rounded(float value) { return load(store(value)); }
};

// No NaN here has low bits to carry out of, since all come from bf16 or from arithmetic.
struct Bf16 {
    using Bits = int16_t;
    static constexpr Bits kMagnitude = 0x7FFF, kInf = 0x7F80;
    static float load(Bits bits) { return bits_as<float>(uint32_t(uint16_t(bits)) << 16); }
    static uint32_t with_rounding_bias(float value) {
        const uint32_t bits = bits_as<uint32_t>(value);
        return bits + 0x7FFF + (bits >> 16 & 1);
    }
    static Bits store(float value) { return with_rounding_bias(value) >> 16; }
    static float rounded(float value) { return bits_as<float>(with_rounding_bias(value) & 0xFFFF0000); }
};

template <class Work>
inline void with_dtype(int dtype, Work work) {
    dtype == kBf16 ? work(Bf16{}) : dtype == kF16 ? work(F16{}) : work(F32{});
}

// Returns the largest magnitude as bits, in which NaN is above Inf, and Inf above all else.
template <class T>
inline typename T::Bits max_magnitude(const typename T::Bits* values, int64_t count) {
    typename T::Bits most = 0;
    for (int64_t i = 0; i < count; ++i) most = larger<typename T::Bits>(most, values[i] & T::kMagnitude);
    return most;
}

template <class Bits, class Work>
inline void for_each_row(const Rows& rows, int64_t first, int64_t stop, Work work) {
    int64_t token = first / rows.groups, group = first % rows.groups;
    for (int64_t row = first; row < stop; ++row) {
        work((Bits*)rows.at + token * rows.token_stride + group * rows.group_stride, row, token);
        if (++group == rows.groups) group = 0, ++token;
    }
}

// Two threads may flag one token.
inline void set_flag(uint8_t* flag) { __atomic_store_n(flag, 1, __ATOMIC_RELAXED); }

}  // namespace
}  // namespace kvguard
