// Defines the vector operations of the loops. The including file has defined, for its instruction set:
// kBytes, Lanes, multiply, load_partial, load_pieces, repeat_piece, zip and sum_each.
#pragma once

#include <cstring>

#include "loop_args.h"

#ifdef __SANITIZE_ADDRESS__  // where inlined loops take three times as long to compile
#define KVGUARD_LAMBDA
#else
#define KVGUARD_LAMBDA __attribute__((always_inline))
#endif
#define KVGUARD_INLINE inline KVGUARD_LAMBDA

namespace kvguard {
namespace {

template <class Element, int Bytes>
struct VectorType {
    typedef Element Type __attribute__((vector_size(Bytes)));
};

template <class Element, int Bytes = kBytes>
using Vector = typename VectorType<Element, Bytes>::Type;

using Words = Vector<uint32_t>;
using Quad = Vector<uint64_t, 32>;
using QuadWords = Vector<uint32_t, 32>;

template <class T>
KVGUARD_INLINE T load(const void* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

template <class T>
KVGUARD_INLINE void store(void* at, T value) {
    std::memcpy(at, &value, sizeof value);
}

// Prefetches into the second-level cache, which can have far more misses outstanding than the first.
// It takes an integer, since the address may lie past the end of a buffer.
KVGUARD_INLINE void prefetch_l2(uintptr_t address) { __builtin_prefetch((const void*)address, 0, 2); }

// The compiler cannot reorder these two. Otherwise GCC bunches the prefetches, so that they wait for each
// other, and loads a vector again for each use.
#ifdef __x86_64__
KVGUARD_INLINE void prefetch_in_order(uintptr_t address) {
    asm volatile("prefetcht1 %0" ::"m"(*(const char*)address));
}

KVGUARD_INLINE Lanes in_register(Lanes data) {
    asm volatile("" : "+v"(data));
    return data;
}
#elif defined(KVGUARD_NEON)
KVGUARD_INLINE void prefetch_in_order(uintptr_t address) { asm volatile("prfm pldl2keep, [%0]" ::"r"(address)); }

KVGUARD_INLINE Lanes in_register(Lanes data) {
    asm volatile("" : "+w"(data));
    return data;
}
#else
KVGUARD_INLINE void prefetch_in_order(uintptr_t address) { prefetch_l2(address); }
KVGUARD_INLINE Lanes in_register(Lanes data) { return data; }
#endif

// Returns a mask with ones in the first `count` lanes.
KVGUARD_INLINE Lanes first_lanes(size_t count) {
    static constexpr uint64_t kEdge[16] = {~0ull, ~0ull, ~0ull, ~0ull, ~0ull, ~0ull, ~0ull, ~0ull};
    return load<Lanes>(kEdge + 8 - count);
}

template <class Mask>
KVGUARD_INLINE bool any(Mask mask) {
    uint64_t bits = 0;
    for (size_t i = 0; i < sizeof mask / 8; ++i) bits |= ((Vector<uint64_t, sizeof mask>)mask)[i];
    return bits != 0;
}

// Lane r gets bytes r, r + 4, r + 8, ...
KVGUARD_INLINE Quad deinterleave(Quad data) {
#ifdef __AVX2__
    const __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m256i words = _mm256_shuffle_epi8((__m256i)data, _mm256_broadcastsi128_si256(order));
    return (Quad)_mm256_permutevar8x32_epi32(words, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#elif defined(KVGUARD_NEON)
    return load<Quad>(vld4_u8((const uint8_t*)&data).val);
#else
    uint8_t bytes[sizeof data];
    for (size_t i = 0; i < sizeof data; ++i) bytes[i] = ((const uint8_t*)&data)[i % 8 * 4 + i / 8];
    return load<Quad>(bytes);
#endif
}

KVGUARD_INLINE Quad multiply_quads(Quad a, Quad b) {
#ifdef __AVX2__
    return (Quad)_mm256_mul_epu32((__m256i)a, (__m256i)b);
#elif defined(KVGUARD_NEON)
    const Lanes halves[] = {multiply(Lanes{a[0], a[1]}, Lanes{b[0], b[1]}),
                            multiply(Lanes{a[2], a[3]}, Lanes{b[2], b[3]})};
    return load<Quad>(halves);
#else
    return (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF);
#endif
}

}  // namespace
}  // namespace kvguard
