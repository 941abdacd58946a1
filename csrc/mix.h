// The digest's mixer (docs/digest.md): MurmurHash3's 32-bit finaliser, for a word or a vector of words.
#pragma once

namespace kvguard {
namespace {

template <class Words>
inline Words mix32(Words x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

}  // namespace
}  // namespace kvguard
