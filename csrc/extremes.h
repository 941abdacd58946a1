// The NaN and Inf test of pass one, at two operations a vector.
//
// In a sign-and-magnitude format the non-finite codes are the largest of each sign. So the signed
// maximum finds the positive ones and the unsigned maximum the negative ones, and the two limits
// can differ, which lets a field allow -Inf. The fnuz NaN, 0x80, is the signed minimum instead.
#pragma once

#include "vector.h"

namespace kvguard {
namespace {

template <class Signed, class Unsigned>
struct Maxima {
    Vector<Signed> as_signed{};
    Vector<Unsigned> as_unsigned{};

    KVGUARD_INLINE void see(Lanes data) {
        const auto s = (Vector<Signed>)data;
        const auto u = (Vector<Unsigned>)data;
        as_signed = s > as_signed ? s : as_signed;
        as_unsigned = u > as_unsigned ? u : as_unsigned;
    }

    KVGUARD_INLINE Lanes hits(const FieldLoop& field) const {
        return (Lanes)(as_signed > (Signed)field.signed_max) |
               (Lanes)(as_unsigned > (Unsigned)field.unsigned_max);
    }
};

struct Minimum {
    Vector<int8_t> least{};

    KVGUARD_INLINE void see(Lanes data) {
        const auto s = (Vector<int8_t>)data;
        least = s < least ? s : least;
    }

    KVGUARD_INLINE Lanes hits(const FieldLoop&) const { return (Lanes)(least == INT8_MIN); }
};

struct Untested {
    KVGUARD_INLINE void see(Lanes) {}
    KVGUARD_INLINE Lanes hits(const FieldLoop&) const { return Lanes{}; }
};

}  // namespace
}  // namespace kvguard
