// Computes RMSNorm, with an optional residual add before it and optional quantisation after it.
#pragma once

#include <memory>

#include "norm_loops.h"

namespace kvguard {
namespace {

template <class T>
inline void quantise(const NormCall& call, const typename T::Bits* y, int64_t row) {
    const int64_t width = call.x.width, block = call.block;
    for (int64_t at = 0; at < width; at += block, y += block) {
        float scale = call.output == kStaticFp8 ? *call.scales : 0;
        if (call.output != kStaticFp8) {
            const float most = T::load(max_magnitude<T>(y, block));
            scale = call.output == kDynamicFp8 ? larger(most / 448, 1.f / (448 * 512))
                                               : larger(most / 127, 0x1p-23f);
            call.scales[(row * width + at) / block] = scale;
        }
        const float factor = 1 / scale;
        uint8_t* __restrict out = (uint8_t*)call.out + row * width + at;
        if (call.output == kDynamicInt8)
            for (int64_t i = 0; i < block; ++i) out[i] = to_int8(T::load(y[i]) * factor);
        else
            for (int64_t i = 0; i < block; ++i) out[i] = to_e4m3(T::load(y[i]) * factor);
    }
}

template <class T>
void norm_rows(const NormCall& call, int64_t first, int64_t stop) {
    using Bits = typename T::Bits;
    struct Element {  // a type of this instruction set's own, for the same reason as `smaller`
        Bits bits;
    };
    const int64_t width = call.x.width;
    const std::unique_ptr<Element[]> scratch(call.output == kPlain ? nullptr : new Element[width]);
    for_each_row<const Bits>(call.x, first, stop, [&](const Bits* x, int64_t row, int64_t token) {
        if (call.residual) {
            Bits* sum = (Bits*)call.residual + row * width;
            add_to<T>(sum, x, width);
            x = sum;
        }
        const float squares = sum_of_squares<T>(x, width);
        // Finite values can overflow the sum, so it only says when to look.
        if (call.flags && !__builtin_isfinite(squares) && max_magnitude<T>(x, width) >= T::kInf)
            set_flag(call.flags + token);
        const float factor = 1 / __builtin_sqrtf(squares / width + call.eps);
        Bits* y = scratch ? (Bits*)scratch.get() : (Bits*)call.out + row * width;
        scale_to<T>(y, x, factor, call.weight, width);
        if (scratch) quantise<T>(call, y, row);
    });
}

void norm(const NormCall& call, int64_t first, int64_t stop) {
    with_dtype(call.dtype, [&](auto type) { norm_rows<decltype(type)>(call, first, stop); });
}

}  // namespace
}  // namespace kvguard
