// Defines the digest's keys (docs/formats.md).
#pragma once

#include <cstdint>

namespace kvguard {

constexpr uint32_t kWordKeyStep = 0x9E3779B9, kRowKeyStart = 0x6A09E667;

inline uint32_t mix32(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

}  // namespace kvguard
