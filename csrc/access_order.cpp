#include "access_order.h"

#include <algorithm>

namespace kvguard {
namespace {

constexpr uint32_t kShortRowBytes = 16;
constexpr int64_t kMaxPrefetchBytes = 16384;
// Within this many bytes, rows are ordered by loop and not by address, so that segments are long.
constexpr int64_t kWindowBytes = 8192;
constexpr int64_t kMaxRunBytes = 2048;

struct Access {
    Step step;
    Pattern pattern;
    size_t field;
    size_t loop;  // the first field whose loop would do the same
    uint64_t address;
};

struct Run {
    uint64_t address;
    int64_t bytes;
    size_t field;
};

bool same_test(const FieldLoop& a, const FieldLoop& b) {
    return a.test == b.test && a.signed_max == b.signed_max && a.unsigned_max == b.unsigned_max;
}

size_t find_same_loop(const Geometry& geometry, size_t f, bool rows_too) {
    const Field& field = geometry.fields[f];
    for (size_t g = 0;; ++g) {
        const Field& other = geometry.fields[g];
        const bool same_rows = field.row_bytes == other.row_bytes && field.units == other.units;
        if (same_test(geometry.loops[f], geometry.loops[g]) && (same_rows || !rows_too)) return g;
    }
}

bool evenly_spaced(const int64_t* offsets, int64_t count, int64_t stride) {
    for (int64_t i = 1; i < count; ++i)
        if (offsets[i] != offsets[0] + i * stride) return false;
    return true;
}

Pattern pattern_at(const Field& field, int64_t row, int64_t slice_rows) {
    const auto rows_apart = [&](int64_t count, int64_t stride) {
        return row + count <= slice_rows && evenly_spaced(&field.rows[row], count, stride);
    };
    if (field.units.empty() && field.row_bytes == 8 && rows_apart(4, 8)) return Pattern::kFour;
    if (field.units.empty()) return field.row_bytes <= kShortRowBytes ? Pattern::kShort : Pattern::kRow;
    if (field.unit == kPieceBytes) return Pattern::kPieces;
    if (field.row_bytes % 8) return Pattern::kScatter;
    if (rows_apart(kPieceBytes / field.unit, field.unit)) return Pattern::kTile;
    const bool interleaved =
        field.unit == 1 && rows_apart(4, 1) && evenly_spaced(field.units.data(), field.row_bytes, 4);
    return interleaved ? Pattern::kInterleaved : Pattern::kScatter;
}

uint32_t rows_in(Pattern pattern, uint32_t unit) {
    return pattern == Pattern::kTile                                       ? kPieceBytes / unit
           : pattern == Pattern::kFour || pattern == Pattern::kInterleaved ? 4
                                                                           : 1;
}

// Returns the first field that lies the same distance from `f` in every slice of every layer of the geometry.
size_t find_anchor(const LayerSpec& layer, const Geometry& geometry, size_t f) {
    for (size_t g = 0; g < f; ++g) {
        const auto &a = geometry.fields[f].rows, &b = geometry.fields[g].rows;
        bool together = distance_in_page(layer[g], layer[f]).has_value();
        for (size_t row = 0; together && row < a.size(); row += geometry.slice_rows)
            together = a[row] == b[row];
        if (together) return find_anchor(layer, geometry, g);
    }
    return f;
}

// Returns the rows of the fields that have this anchor, in memory order.
std::vector<Access> list_rows(const LayerSpec& layer, const Geometry& geometry, size_t anchor) {
    std::vector<Access> accesses;
    uint32_t field_head = 0;
    for (size_t f = 0; f < layer.size(); field_head += geometry.fields[f++].heads.size()) {
        if (find_anchor(layer, geometry, f) != anchor) continue;
        const Field& field = geometry.fields[f];
        const size_t loop = find_same_loop(geometry, f, true);
        for (uint32_t head = 0; head < field.heads.size(); ++head) {
            for (uint32_t row = 0, rows; row < geometry.slice_rows; row += rows) {
                const Pattern pattern = pattern_at(field, row, geometry.slice_rows);
                rows = rows_in(pattern, field.unit);
                const Step step{0, 0, rows * field.row_bytes, field_head + head, row};
                accesses.push_back(
                    {step, pattern, f, loop, layer[f].address + field.heads[head] + field.rows[row]});
            }
        }
    }
    std::stable_sort(accesses.begin(), accesses.end(),
                     [](auto& a, auto& b) { return a.address < b.address; });
    return accesses;
}

// Returns the accessed bytes in memory order, with neighbours merged where one test serves both.
std::vector<Run> merge_runs(const Geometry& geometry, const std::vector<Access>& accesses) {
    std::vector<Run> runs, joined;
    for (const Access& each : accesses) {
        const Field& field = geometry.fields[each.field];
        const int64_t units = field.units.empty() ? 1 : field.row_bytes / field.unit;
        for (int64_t u = 0; u < units; ++u)
            runs.push_back(
                {each.address + (units > 1 ? field.units[u] : 0), each.step.bytes / units, each.field});
    }
    std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) { return a.address < b.address; });
    for (const Run& run : runs) {
        Run* last = joined.empty() ? nullptr : &joined.back();
        const bool adjacent = last && last->address + last->bytes == run.address;
        if (adjacent && same_test(geometry.loops[last->field], geometry.loops[run.field]))
            last->bytes += run.bytes;
        else joined.push_back(run);
    }
    return joined;
}

std::vector<Access> split_runs(const Geometry& geometry, const std::vector<Run>& runs) {
    std::vector<Access> accesses;
    for (const Run& run : runs) {
        const size_t loop = find_same_loop(geometry, run.field, false);
        for (int64_t at = 0; at < run.bytes; at += kMaxRunBytes) {
            const uint32_t bytes = std::min(run.bytes - at, kMaxRunBytes);
            accesses.push_back({{0, 0, bytes, 0, 0}, Pattern::kRun, run.field, loop, run.address + at});
        }
    }
    return accesses;
}

// Sorts the accesses by loop within each window. Returns whether that changed the order.
bool group_by_loop(std::vector<Access>& accesses) {
    const auto by_loop = [](const Access& a, const Access& b) {
        return std::tie(a.loop, a.pattern) < std::tie(b.loop, b.pattern);
    };
    bool changed = false;
    for (auto begin = accesses.begin(), end = begin; begin != accesses.end(); begin = end) {
        while (end != accesses.end() && end->address - begin->address < kWindowBytes) ++end;
        changed |= !std::is_sorted(begin, end, by_loop);
        std::stable_sort(begin, end, by_loop);
    }
    return changed;
}

// While a step reads n bytes it prefetches the n that lie a fixed distance further on in memory order,
// running over into the next slice at the end.
void append_steps(AccessOrder& order, const Geometry& geometry, uint32_t anchor, uint64_t base,
                  std::vector<Access> accesses, const std::vector<Run>& runs) {
    int64_t margin = group_by_loop(accesses) ? kWindowBytes : 0, bytes = 0;
    for (const Access& each : accesses) {
        bytes += each.step.bytes;
        // A reordered row touches its whole head at once, so stay a head ahead of it.
        const int64_t head_bytes = geometry.fields[each.field].row_bytes * geometry.slice_rows;
        if (each.pattern >= Pattern::kPieces)
            margin = std::max(margin, std::min(head_bytes, kMaxPrefetchBytes));
    }
    size_t run = 0;
    int64_t into = std::min(kPrefetchBytes + margin, bytes);
    for (Access& each : accesses) {
        for (; into >= runs[run % runs.size()].bytes; ++run) into -= runs[run % runs.size()].bytes;
        each.step.offset = each.address - base;
        each.step.ahead = runs[run % runs.size()].address - base + into;
        into += each.step.bytes;

        const Step* step = &order.steps.emplace_back(each.step);
        const Segment segment{&geometry.loops[each.loop], step,        step, anchor,
                              run >= runs.size(),         each.pattern};
        const auto kind = [](const Segment& s) { return std::tie(s.loop, s.anchor, s.wraps, s.pattern); };
        if (order.segments.empty() || kind(order.segments.back()) != kind(segment))
            order.segments.push_back(segment);
        ++order.segments.back().end;
    }
}

}  // namespace

AccessOrder build_access_order(const LayerSpec& layer, const Geometry& geometry, bool by_rows) {
    std::vector<std::vector<Access>> accesses;
    std::vector<std::vector<Run>> runs;
    size_t count = 0;
    for (size_t anchor = 0; anchor < layer.size(); ++anchor) {
        const std::vector<Access> rows = list_rows(layer, geometry, anchor);
        runs.push_back(merge_runs(geometry, rows));
        accesses.push_back(by_rows ? rows : split_runs(geometry, runs.back()));
        count += accesses.back().size();
    }
    AccessOrder order;
    order.steps.reserve(count);  // so that the segments' pointers stay valid
    for (size_t anchor = 0; anchor < layer.size(); ++anchor)
        append_steps(order, geometry, anchor, layer[anchor].address, accesses[anchor], runs[anchor]);
    return order;
}

}  // namespace kvguard
