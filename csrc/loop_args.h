// What the inner loops are given: plain data only, because each instruction set is its own
// translation unit, and an inline function shared with the others could be linked in from the wrong one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/calls.h"

namespace kvguard {

// Layers read side by side: 8, 4 or 1. One core draws about half as much again from several distant
// streams as from one, and they share their keys and their bookkeeping.
constexpr int kStreams = 8;
constexpr int kMaxVectorBytes = 64;
constexpr int kLineBytes = 64;
constexpr int kPieceBytes = 16;
constexpr int kPrefetchBytes = 2048;

// How pass one spots NaN and Inf: by the extremes of the elements, read as integers.
enum class Test : uint8_t { kNone, kMax8, kMax16, kMax32, kMin8 };

enum class Pattern : uint8_t {
    kRun,          // any contiguous bytes, for a scan with no digest
    kRow,          // one row, contiguous
    kShort,        // the same, too short to be worth a vector of its own
    kFour,         // four rows of 8 bytes, end to end
    kInterleaved,  // four rows whose bytes alternate, as NVFP4's V scales do
    kPieces,       // one row, in runs of 16 bytes
    kTile,         // transposed: 16 / unit rows, whose units lie side by side
    kScatter,      // one row, in any other order
};

struct FieldLoop {
    Test test;
    uint32_t signed_max;    // the largest healthy element, read as signed
    uint32_t unsigned_max;  // and as unsigned
    uint32_t row_bytes;
    uint32_t unit;         // bytes of a row that are sure to be adjacent: 1, 2, 4, 8 or 16
    const int64_t* units;  // the offset of each unit in its row, padded with zeros to a whole vector
};

// Its offsets are from its sweep's anchor.
struct Step {
    int64_t offset;
    int64_t ahead;  // what to prefetch meanwhile
    uint32_t bytes;
    uint32_t field_head;  // index of this (field, head)
    uint32_t row;
};

// Successive steps that one loop can take with no decision between them.
struct Segment {
    const FieldLoop* loop;
    const Step *begin, *end;
    uint32_t anchor;  // a field
    bool wraps;       // it prefetches from the next slice
    Pattern pattern;
};

// Room for the running sums of one owner in one range, in whatever form an instruction set keeps them.
struct alignas(kMaxVectorBytes) Sums {
    uint8_t bytes[(kStreams + 1) * kMaxVectorBytes];
};

// Pass one over one slice of a block, in layers that are laid out alike.
struct SliceArgs {
    const Segment* segments;
    size_t num_segments;
    int streams;
    const uint8_t* const* bases;  // [field][kStreams]
    const int64_t* to_next;       // [field]: how far off the next slice is
    const int32_t* sum_index;     // [row]: where its range starts in `sums`; negative to leave it unread
    const uint32_t* row_keys;     // two a row
    const uint32_t* word_keys;    // one per 32-bit word of a row
    const uint32_t* tile_keys;    // the same, with every 64-bit lane twice
    Sums* sums;                   // [range][owner]
};

// The benchmark's baseline: `count` runs of `bytes` each, `streams` of them side by side.
struct ReadArgs {
    const uint64_t* addresses;
    size_t count;
    size_t bytes;
    int streams;
    bool prefetch;
};

struct Isa {
    const char* name;
    bool (*scan)(const SliceArgs&);                                   // true if it met a NaN or an Inf
    void (*drain)(Sums&, int streams, uint64_t (&totals)[kStreams]);  // and leaves zeros
    uint64_t (*read)(const ReadArgs&);
    EngineLoops engine;
};

extern const Isa kPortable, kAvx2, kAvx512;

}  // namespace kvguard
