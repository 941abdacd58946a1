// Declares the arguments of the engine-side ops. kvguard/engine has checked every one.
#pragma once

#include <cstdint>

namespace kvguard {

enum Dtype { kF32, kF16, kBf16 };
enum Output { kPlain, kStaticFp8, kDynamicFp8, kDynamicInt8 };

// Rows are indexed [token][group], with strides in elements. A row's own elements are contiguous.
struct Rows {
    void* at;
    int64_t tokens, groups, width, token_stride, group_stride;
};

// An element is NaN or Inf when ((bits ^ flip) & mask) >= first_bad.
struct FlagCall {
    Rows x;
    int bytes;
    uint32_t flip, mask, first_bad;
    uint8_t* flags;  // one a token
};

struct NormCall {
    Rows x;
    int dtype;
    void* residual;  // or null
    const void* weight;
    float eps;
    int output;
    void* out;
    float* scales;
    int64_t block;   // elements that share a dynamic scale
    uint8_t* flags;  // or null
};

struct Nvfp4Call {
    Rows x;
    int dtype;
    const float* global_scale;
    bool swizzled, mask;
    uint8_t* out;
    uint8_t* scales;
    uint8_t* flags;  // or null
};

struct LogitsCall {
    Rows x;  // a token is a row
    int dtype;
    const int64_t* requests;  // or null
    bool sanitise;
    uint8_t* flags;  // [reason][request]
    int64_t flag_stride;
};

// Each works on the rows from `first` to `stop`.
struct EngineLoops {
    void (*flag)(const FlagCall&, int64_t first, int64_t stop);
    void (*norm)(const NormCall&, int64_t first, int64_t stop);
    void (*nvfp4)(const Nvfp4Call&, int64_t first, int64_t stop);
    void (*logits)(const LogitsCall&, int64_t first, int64_t stop);
};

}  // namespace kvguard
