// Pass one, written once for every instruction set: each sweep gets the tightest loop that fits it.
#pragma once

#include "visit.h"

namespace kvguard {
namespace {

KVGUARD_INLINE bool in_one_range(const int32_t* slots, int rows) {
    int32_t differences = 0;
    for (int r = 1; r < rows; ++r) differences |= slots[r] ^ slots[0];
    return differences == 0 && slots[0] >= 0;
}

// `Size` is the row's bytes, where they are worth knowing while compiling, or a tile's unit.
template <int S, class Tester, Shape kShape, int Size = 0>
__attribute__((noinline)) bool take_steps(const Walk& shared, const Sweep& sweep) {
    // Copies cannot be aliased by the stores to the sums.
    const Walk walk = shared;
    const FieldLoop field = *sweep.loop;
    const int64_t wrap = sweep.wraps ? walk.to_next[sweep.anchor] : 0;
    const uint8_t* bases[S];
    for (int s = 0; s < S; ++s) bases[s] = walk.bases[sweep.anchor * kStreams + s];

    bool hit = false;
    constexpr bool kFours = kShape == Shape::kFour || kShape == Shape::kWoven;
    typename Tester::template Of<kFours || kShape == Shape::kShort ? sizeof(Quad) : kBytes> extremes{};
    for (const Step *step = sweep.begin, *end = sweep.end; step != end; ++step) {
        Visit<S, decltype(extremes)> visit{walk,        field,   bases, step->offset, step->ahead + wrap,
                                           step->owner, extremes};
        const uint32_t row = step->row;
        if constexpr (kShape == Shape::kRun) {
            visit.run(step->bytes);
        } else if constexpr (kFours || kShape == Shape::kTile) {
            const Sweep alone{sweep.loop, step, step + 1, sweep.anchor, sweep.wraps, kShape};
            constexpr Shape kOneByOne = kShape == Shape::kFour ? Shape::kShort : Shape::kScatter;
            if (!in_one_range(walk.slots + row, kFours ? 4 : kPieceBytes / (Size ? Size : 1)))
                hit |= take_steps<S, Tester, kOneByOne>(shared, alone);
            else if constexpr (kFours) visit.template four_rows<kShape == Shape::kWoven>(row);
            else visit.template tile<Size>(row);
        } else if constexpr (kShape == Shape::kScatter || kShape == Shape::kShort) {
            const size_t bytes = Size ? Size : field.row_bytes;
            for (uint32_t r = 0; r * bytes < step->bytes; ++r) {
                if (walk.slots[row + r] < 0) continue;
                if constexpr (kShape == Shape::kShort) visit.short_row(row + r, r * bytes, bytes);
                else visit.scatter(row + r, r * field.unit);
            }
        } else if (walk.slots[row] >= 0) {
            if constexpr (kShape == Shape::kRow) visit.row(row, Size ? Size : field.row_bytes);
            else visit.pieces(row);
        }
    }
    return hit || extremes.hit(field);
}

template <int S, class Tester>
bool take_sweep(const Walk& walk, const Sweep& sweep) {
    const uint32_t bytes = sweep.loop->row_bytes, unit = sweep.loop->unit;
    switch (sweep.shape) {
        case Shape::kRun: return take_steps<S, Tester, Shape::kRun>(walk, sweep);
        case Shape::kRow:
            if (S == kStreams && bytes == 64)
                return take_steps<kStreams, Tester, Shape::kRow, 64>(walk, sweep);
            if (S == kStreams && bytes == 128)
                return take_steps<kStreams, Tester, Shape::kRow, 128>(walk, sweep);
            return take_steps<S, Tester, Shape::kRow>(walk, sweep);
        case Shape::kShort:
            if (S == kStreams && bytes == 16)
                return take_steps<kStreams, Tester, Shape::kShort, 16>(walk, sweep);
            return take_steps<S, Tester, Shape::kShort>(walk, sweep);
        case Shape::kFour: return take_steps<S, Tester, Shape::kFour>(walk, sweep);
        case Shape::kWoven: return take_steps<S, Tester, Shape::kWoven>(walk, sweep);
        case Shape::kPieces: return take_steps<S, Tester, Shape::kPieces>(walk, sweep);
        case Shape::kTile:
            if (unit == 1) return take_steps<S, Tester, Shape::kTile, 1>(walk, sweep);
            if (unit == 2) return take_steps<S, Tester, Shape::kTile, 2>(walk, sweep);
            if (unit == 4) return take_steps<S, Tester, Shape::kTile, 4>(walk, sweep);
            return take_steps<S, Tester, Shape::kTile, 8>(walk, sweep);
        default: return take_steps<S, Tester, Shape::kScatter>(walk, sweep);
    }
}

template <int S>
bool take_sweeps(const Walk& walk) {
    bool hit = false;
    for (size_t i = 0; i < walk.num_sweeps; ++i) {
        const Sweep& sweep = walk.sweeps[i];
        switch (sweep.loop->test) {
            case Test::kMax8: hit |= take_sweep<S, Maxima<int8_t, uint8_t>>(walk, sweep); break;
            case Test::kMax16: hit |= take_sweep<S, Maxima<int16_t, uint16_t>>(walk, sweep); break;
            case Test::kMax32: hit |= take_sweep<S, Maxima<int32_t, uint32_t>>(walk, sweep); break;
            case Test::kMin8: hit |= take_sweep<S, Minimum>(walk, sweep); break;
            case Test::kNone:
                if (sweep.shape != Shape::kRun) take_sweep<S, Untested>(walk, sweep);
        }
    }
    return hit;
}

bool pass_one(const Walk& walk) {
    if (walk.streams == kStreams) return take_sweeps<kStreams>(walk);
    return walk.streams == 4 ? take_sweeps<4>(walk) : take_sweeps<1>(walk);
}

}  // namespace
}  // namespace kvguard
