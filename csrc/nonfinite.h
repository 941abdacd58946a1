// Pass one tests for NaN and Inf with two operations a vector.
//
// In a sign-and-magnitude format the non-finite codes are the largest of each sign. So the signed
// maximum finds the positive ones and the unsigned maximum the negative ones, and the two limits
// can differ, which lets a field allow -Inf. The fnuz NaN, 0x80, is the signed minimum instead.
#pragma once

#include "vector.h"

namespace kvguard {
namespace {

template <class Signed, class Unsigned>
struct MaxTest {
    template <int Bytes>
    struct State {
        Vector<Signed, Bytes> as_signed{};
        Vector<Unsigned, Bytes> as_unsigned{};

        KVGUARD_INLINE void update(Vector<uint64_t, Bytes> data) {
            const auto s = (Vector<Signed, Bytes>)data;
            const auto u = (Vector<Unsigned, Bytes>)data;
            as_signed = s > as_signed ? s : as_signed;
            as_unsigned = u > as_unsigned ? u : as_unsigned;
        }

        KVGUARD_INLINE bool hit(const FieldLoop& field) const {
            return any((as_signed > (Signed)field.signed_max) | (as_unsigned > (Unsigned)field.unsigned_max));
        }
    };
};

struct MinTest {
    template <int Bytes>
    struct State {
        Vector<int8_t, Bytes> least{};

        KVGUARD_INLINE void update(Vector<uint64_t, Bytes> data) {
            const auto s = (Vector<int8_t, Bytes>)data;
            least = s < least ? s : least;
        }

        KVGUARD_INLINE bool hit(const FieldLoop&) const { return any(least == INT8_MIN); }
    };
};

struct NoTest {
    template <int Bytes>
    struct State {
        KVGUARD_INLINE void update(Vector<uint64_t, Bytes>) {}
        KVGUARD_INLINE bool hit(const FieldLoop&) const { return false; }
    };
};

}  // namespace
}  // namespace kvguard
