// Declares the inner loops' arguments. They are plain data only, because each instruction set is its own
// translation unit, and an inline function shared with the others could be linked in from the wrong one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/calls.h"

namespace kvguard {

// Layers are read side by side, 8, 4 or 1 at a time. One core reads about 1.5 times as fast from several
// distant streams as from one, and the streams share their keys and their bookkeeping.
constexpr int kStreams = 8;
constexpr int kMaxVectorBytes = 64;
constexpr int kLineBytes = 64;
constexpr int kPieceBytes = 16;
// Into L2. On Zen 5, none and 4 KiB were slower, and 1 KiB or L1 gained no more than the noise.
constexpr int kPrefetchBytes = 2048;

// Pass one detects NaN and Inf by the extremes of the elements, read as integers.
enum class Test : uint8_t { kNone, kMax8, kMax16, kMax32, kMin8 };

enum class Pattern : uint8_t {
    kRun,          // any contiguous bytes, for a scan with no digest
    kRow,          // one row, contiguous
    kShort,        // one contiguous row, too short to be worth a vector of its own
    kFour,         // four rows of 8 bytes, end to end
    kInterleaved,  // four rows whose bytes alternate, as NVFP4's V scales do
    kPieces,       // one row, in runs of 16 bytes
    kTile,         // transposed: 16 / unit rows, whose units lie side by side
    kScatter,      // one row, in any other order
};

struct FieldLoop {
    Test test;
    uint32_t signed_max;    // the largest healthy element, read as signed
    uint32_t unsigned_max;  // the largest healthy element, read as unsigned
    uint32_t row_bytes;
    uint32_t unit;         // bytes of a row that are sure to be adjacent: 1, 2, 4, 8 or 16
    const int64_t* units;  // the offset of each unit in its row, padded with zeros to a whole vector
};

// A step's offsets are relative to its segment's anchor field.
struct Step {
    int64_t offset;
    int64_t ahead;  // the offset to prefetch meanwhile
    uint32_t bytes;
    uint32_t field_head;  // index of this (field, head)
    uint32_t row;
};

// A segment is a run of successive steps that one loop can take with no decision between them.
struct Segment {
    const FieldLoop* loop;
    const Step *begin, *end;
    uint32_t anchor;  // the field that the steps' offsets are relative to
    bool wraps;       // whether it prefetches from the next slice
    Pattern pattern;
};

// Holds the running sums of one (field, head) in one range, in whatever form an instruction set keeps them.
struct alignas(kMaxVectorBytes) Sums {
    uint8_t bytes[(kStreams + 1) * kMaxVectorBytes];
};

// Describes pass one over one slice of a block, in layers that share a geometry.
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
    Sums* sums;                   // [range][field_head]
};

// The benchmark's baseline reads `count` runs of `bytes` each, `streams` of them side by side.
struct ReadArgs {
    const uint64_t* addresses;
    size_t count;
    size_t bytes;
    int streams;
    bool prefetch;
};

struct Isa {
    const char* name;
    int most_streams;
    bool (*scan)(const SliceArgs&);                                   // true if it met a NaN or an Inf
    void (*drain)(Sums&, int streams, uint64_t (&totals)[kStreams]);  // also zeroes the sums
    uint64_t (*read)(const ReadArgs&);
    EngineLoops engine;
};

extern const Isa kPortable, kAvx2, kAvx512, kNeon;

}  // namespace kvguard
