// These loops check any tensor's tokens, and rows of logits, for NaN and Inf.
#pragma once

#include <type_traits>

#include "number_formats.h"

namespace kvguard {
namespace {

template <class Bits>
void flag_rows(const FlagCall& call, int64_t first, int64_t stop) {
    const Bits flip = call.flip, mask = call.mask;
    for_each_row<const Bits>(call.x, first, stop, [&](const Bits* x, int64_t, int64_t token) {
        Bits most = 0;
        for (int64_t i = 0; i < call.x.width; ++i) most = larger<Bits>(most, (x[i] ^ flip) & mask);
        if (most >= call.first_bad) set_flag(call.flags + token);
    });
}

void flag(const FlagCall& call, int64_t first, int64_t stop) {
    (call.bytes == 1   ? flag_rows<uint8_t>
     : call.bytes == 2 ? flag_rows<uint16_t>
                       : flag_rows<uint32_t>)(call, first, stop);
}

template <class T>
void logits_rows(const LogitsCall& call, int64_t first, int64_t stop) {
    using Bits = std::make_unsigned_t<typename T::Bits>;
    constexpr Bits minus_inf = Bits(T::kInf) | Bits(~T::kMagnitude);
    const int64_t width = call.x.width;
    for_each_row<Bits>(call.x, first, stop, [&](Bits* x, int64_t row, int64_t) {
        // As signed bits, +Inf and positive NaN are the largest. As unsigned ones, -Inf and negative NaN are.
        typename T::Bits most_signed = 0;
        Bits most = 0, least = minus_inf;
        for (int64_t i = 0; i < width; ++i) {
            most_signed = larger(most_signed, ((const typename T::Bits*)x)[i]);
            most = larger(most, x[i]);
            least = smaller(least, x[i]);
        }
        const bool non_finite = most_signed >= T::kInf || most > minus_inf;
        if (!non_finite && least != minus_inf) return;
        const int64_t request = call.requests ? call.requests[row] : row;
        if (request >= 0) set_flag(call.flags + !non_finite * call.flag_stride + request);
        if (call.sanitise)
            for (int64_t i = 0; i < width; ++i) x[i] = non_finite && x[i] == minus_inf ? minus_inf : 0;
    });
}

void logits(const LogitsCall& call, int64_t first, int64_t stop) {
    with_dtype(call.dtype, [&](auto type) { logits_rows<decltype(type)>(call, first, stop); });
}

}  // namespace
}  // namespace kvguard
