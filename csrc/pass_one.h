// Pass one is written once for all instruction sets. Each segment gets the tightest loop that fits it.
#pragma once

#include "inner_loop.h"

namespace kvguard {
namespace {

KVGUARD_INLINE bool in_one_range(const int32_t* sum_index, int rows) {
    int32_t differences = 0;
    for (int r = 1; r < rows; ++r) differences |= sum_index[r] ^ sum_index[0];
    return differences == 0 && sum_index[0] >= 0;
}

// `Size` is the row's bytes, where a compile-time constant pays off, or a tile's unit.
template <int S, class Tester, Pattern kPattern, int Size = 0>
__attribute__((noinline)) bool run_steps(const SliceArgs& shared, const Segment& segment) {
    // These are copies, so that the stores to the sums cannot alias them.
    const SliceArgs slice = shared;
    const FieldLoop field = *segment.loop;
    const int64_t wrap = segment.wraps ? slice.to_next[segment.anchor] : 0;
    const uint8_t* bases[S];
    for (int s = 0; s < S; ++s) bases[s] = slice.bases[segment.anchor * kStreams + s];

    bool hit = false;
    constexpr bool kFours = kPattern == Pattern::kFour || kPattern == Pattern::kInterleaved;
    typename Tester::template State<kFours || kPattern == Pattern::kShort ? sizeof(Quad) : kBytes> extremes{};
    for (const Step *step = segment.begin, *end = segment.end; step != end; ++step) {
        StepReader<S, decltype(extremes)> reader{
            slice, field, bases, step->offset, step->ahead + wrap, step->field_head, extremes};
        const uint32_t row = step->row;
        if constexpr (kPattern == Pattern::kRun) {
            reader.run(step->bytes);
        } else if constexpr (kFours || kPattern == Pattern::kTile) {
            const Segment alone{segment.loop, step, step + 1, segment.anchor, segment.wraps, kPattern};
            constexpr Pattern kOneByOne = kPattern == Pattern::kFour ? Pattern::kShort : Pattern::kScatter;
            if (!in_one_range(slice.sum_index + row, kFours ? 4 : kPieceBytes / (Size ? Size : 1)))
                hit |= run_steps<S, Tester, kOneByOne>(shared, alone);
            else if constexpr (kFours) reader.template four_rows<kPattern == Pattern::kInterleaved>(row);
            else reader.template tile<Size>(row);
        } else if constexpr (kPattern == Pattern::kScatter || kPattern == Pattern::kShort) {
            const size_t bytes = Size ? Size : field.row_bytes;
            for (uint32_t r = 0; r * bytes < step->bytes; ++r) {
                if (slice.sum_index[row + r] < 0) continue;
                if constexpr (kPattern == Pattern::kShort) reader.short_row(row + r, r * bytes, bytes);
                else reader.scatter(row + r, r * field.unit);
            }
        } else if (slice.sum_index[row] >= 0) {
            if constexpr (kPattern == Pattern::kRow) reader.row(row, Size ? Size : field.row_bytes);
            else reader.pieces(row);
        }
    }
    return hit || extremes.hit(field);
}

template <int S, class Tester>
bool run_segment(const SliceArgs& slice, const Segment& segment) {
    const uint32_t bytes = segment.loop->row_bytes, unit = segment.loop->unit;
    switch (segment.pattern) {
        case Pattern::kRun: return run_steps<S, Tester, Pattern::kRun>(slice, segment);
        case Pattern::kRow:
            if (S == 4 && bytes == 64) return run_steps<4, Tester, Pattern::kRow, 64>(slice, segment);
            if (S == 4 && bytes == 128) return run_steps<4, Tester, Pattern::kRow, 128>(slice, segment);
            return run_steps<S, Tester, Pattern::kRow>(slice, segment);
        case Pattern::kShort:
            if constexpr (S > 1)
                if (bytes == 16) return run_steps<S, Tester, Pattern::kShort, 16>(slice, segment);
            return run_steps<S, Tester, Pattern::kShort>(slice, segment);
        case Pattern::kFour: return run_steps<S, Tester, Pattern::kFour>(slice, segment);
        case Pattern::kInterleaved: return run_steps<S, Tester, Pattern::kInterleaved>(slice, segment);
        case Pattern::kPieces: return run_steps<S, Tester, Pattern::kPieces>(slice, segment);
        case Pattern::kTile:
            if (unit == 1) return run_steps<S, Tester, Pattern::kTile, 1>(slice, segment);
            if (unit == 2) return run_steps<S, Tester, Pattern::kTile, 2>(slice, segment);
            if (unit == 4) return run_steps<S, Tester, Pattern::kTile, 4>(slice, segment);
            return run_steps<S, Tester, Pattern::kTile, 8>(slice, segment);
        default: return run_steps<S, Tester, Pattern::kScatter>(slice, segment);
    }
}

template <int S>
bool run_segments(const SliceArgs& slice) {
    bool hit = false;
    for (size_t i = 0; i < slice.num_segments; ++i) {
        const Segment& segment = slice.segments[i];
        switch (segment.loop->test) {
            case Test::kMax8: hit |= run_segment<S, MaxTest<int8_t, uint8_t>>(slice, segment); break;
            case Test::kMax16: hit |= run_segment<S, MaxTest<int16_t, uint16_t>>(slice, segment); break;
            case Test::kMax32: hit |= run_segment<S, MaxTest<int32_t, uint32_t>>(slice, segment); break;
            case Test::kMin8: hit |= run_segment<S, MinTest>(slice, segment); break;
            case Test::kNone:
                if (segment.pattern != Pattern::kRun) run_segment<S, NoTest>(slice, segment);
        }
    }
    return hit;
}

bool pass_one(const SliceArgs& slice) {
    if (slice.streams == kStreams) return run_segments<kStreams>(slice);
    return slice.streams == 4 ? run_segments<4>(slice) : run_segments<1>(slice);
}

}  // namespace
}  // namespace kvguard
