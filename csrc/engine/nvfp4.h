// Quantises to NVFP4: e2m1 values, with an e4m3 scale for each 16.
#pragma once

#include "number_formats.h"

namespace kvguard {
namespace {

constexpr int kBlock = 16, kBlocksAtOnce = 64;

// Returns a scale's offset among tiles of 128 rows by 4 scales, where rows 32 apart lie side by side.
inline int64_t swizzled(int64_t row, int64_t column, int64_t columns) {
    return (row / 128 * ((columns + 3) / 4) + column / 4) * 512 + row % 32 * 16 + row / 32 % 4 * 4 +
           column % 4;
}

template <class T>
inline void block_maxima(const typename T::Bits* x, int blocks, typename T::Bits* __restrict most) {
    for (int block = 0; block < blocks; ++block) most[block] = max_magnitude<T>(x + block * kBlock, kBlock);
}

// Returns whether it masked anything.
template <class T>
inline bool quantise_blocks(const typename T::Bits* x, int blocks, float global, bool mask,
                            uint8_t* __restrict out, uint8_t* __restrict scales) {
    typename T::Bits most[kBlocksAtOnce], masked[kBlocksAtOnce * kBlock];
    block_maxima<T>(x, blocks, most);
    // The scales need the maxima anyway, and a NaN or an Inf is always its block's maximum.
    const bool dirty = mask && max_magnitude<T>(most, blocks) >= T::kInf;
    if (dirty) {
        for (int i = 0; i < blocks * kBlock; ++i) masked[i] = (x[i] & T::kMagnitude) < T::kInf ? x[i] : 0;
        block_maxima<T>(x = masked, blocks, most);
    }
    float factors[kBlocksAtOnce];
    const float inverse = 1 / global;
    for (int block = 0; block < blocks; ++block) {
        const uint8_t code = scales[block] = to_e4m3(global * (T::load(most[block]) * (1.f / 6)));
        const float factor = 1 / (decode<3, -6>(code & 0x7F) * inverse);
        factors[block] = code ? factor : 0;
    }
    float scaled[kBlocksAtOnce * kBlock];
    for (int block = 0; block < blocks; ++block)
#pragma omp simd
        for (int i = 0; i < kBlock; ++i)
            scaled[block * kBlock + i] = T::load(x[block * kBlock + i]) * factors[block];
    for (int i = 0; i < blocks * kBlock / 2; ++i)
        out[i] = to_e2m1(scaled[2 * i]) | to_e2m1(scaled[2 * i + 1]) << 4;
    return dirty;
}

template <class T>
void nvfp4_rows(const Nvfp4Call& call, int64_t first, int64_t stop) {
    const int64_t columns = call.x.width / kBlock;
    for_each_row<const typename T::Bits>(call.x, first, stop, [&](auto* x, int64_t row, int64_t token) {
        for (int64_t column = 0; column < columns; column += kBlocksAtOnce) {
            const int blocks = smaller<int64_t>(kBlocksAtOnce, columns - column);
            uint8_t scales[kBlocksAtOnce] = {}, *out = call.out + (row * columns + column) * kBlock / 2;
            if (quantise_blocks<T>(x + column * kBlock, blocks, *call.global_scale, call.mask, out, scales))
                if (call.flags) set_flag(call.flags + token);
            if (call.swizzled)
                for (int block = 0; block < blocks; block += 4)
                    std::memcpy(call.scales + swizzled(row, column, columns) + block * 128, scales + block,
                                4);
            else std::memcpy(call.scales + row * columns + column, scales, blocks);
        }
    });
}

void nvfp4(const Nvfp4Call& call, int64_t first, int64_t stop) {
    with_dtype(call.dtype, [&](auto type) { nvfp4_rows<decltype(type)>(call, first, stop); });
}

}  // namespace
}  // namespace kvguard
