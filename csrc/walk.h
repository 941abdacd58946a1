// What the inner loops are given: plain data only, because each instruction set is its own
// translation unit, and an inline function shared with the others could be linked in from the wrong one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvguard {

// Layers read side by side. One core draws about half as much again from four distant streams
// as from one, and the four share their bookkeeping.
constexpr int kStreams = 4;
constexpr int kMaxVectorBytes = 64;
constexpr int kLineBytes = 64;
constexpr int kPieceBytes = 16;

// How pass one spots NaN and Inf: by the extremes of the elements, read as integers.
enum class Test : uint8_t { kNone, kMax8, kMax16, kMax32, kMin8 };

enum class Shape : uint8_t {
    kRow,      // one row, contiguous
    kShort,    // the same, too short to be worth a vector of its own
    kPieces,   // one row, in runs of 16 bytes
    kTile,     // transposed: 16 / unit rows, whose units lie side by side
    kScatter,  // one row, in any other order
};

struct FieldLoop {
    Test test;
    uint32_t signed_max;    // the largest healthy element, read as signed
    uint32_t unsigned_max;  // and as unsigned
    uint32_t row_bytes;
    uint32_t unit;         // bytes of a row that are sure to be adjacent: 1, 2, 4, 8 or 16
    const int64_t* units;  // the offset of each unit in its row, padded with zeros to a whole vector
};

struct Step {
    int64_t offset;
    int64_t ahead;  // what to prefetch meanwhile, from `ahead_base`
    uint32_t seed;  // index of this (field, head)
    uint32_t head;
    uint32_t row;
    uint16_t field;
    uint16_t ahead_base;
    Shape shape;
};

// Pass one over one slice of a block, in up to kStreams layers that are laid out alike.
struct Walk {
    const Step* steps;
    size_t num_steps;
    const FieldLoop* fields;
    const uint8_t* const* bases;  // [2 * fields][kStreams]: this slice, then the next
    int streams;                  // 1 or kStreams
    const int32_t* slots;         // [row]: which of `sums` it joins; negative to leave it unread
    uint32_t first_token;
    const uint64_t* seeds;      // [seed][kStreams]
    const uint32_t* word_keys;  // one per 32-bit word of a row
    const uint32_t* tile_keys;  // the same, with every 64-bit lane twice
    size_t heads;
    uint64_t* sums;  // [slot][head][kStreams]; null for a scan with no digest
};

// The benchmark's baseline: `count` runs of `bytes` each, `streams` of them side by side.
struct Read {
    const uint64_t* addresses;
    size_t count;
    size_t bytes;
    int streams;
    bool prefetch;
};

struct Isa {
    const char* name;
    bool (*walk)(const Walk&);  // true if it met a NaN or an Inf
    uint64_t (*read)(const Read&);
};

extern const Isa kPortable, kAvx2, kAvx512;

}  // namespace kvguard
