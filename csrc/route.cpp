#include "route.h"

#include <algorithm>

namespace kvguard {
namespace {

constexpr uint32_t kShortRowBytes = 16;
constexpr int64_t kMaxPrefetchBytes = 16384;
// Within this many bytes, rows are taken loop by loop and not in memory order, so that sweeps are long.
constexpr int64_t kWindowBytes = 8192;
constexpr int64_t kMaxRunBytes = 2048;

struct Stop {
    Step step;
    Shape shape;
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

size_t first_alike(const Geometry& geometry, size_t f, bool rows_too) {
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

Shape shape_at(const Field& field, int64_t row, int64_t slice_rows) {
    const auto rows_apart = [&](int64_t count, int64_t stride) {
        return row + count <= slice_rows && evenly_spaced(&field.rows[row], count, stride);
    };
    if (field.units.empty() && field.row_bytes == 8 && rows_apart(4, 8)) return Shape::kFour;
    if (field.units.empty()) return field.row_bytes <= kShortRowBytes ? Shape::kShort : Shape::kRow;
    if (field.unit == kPieceBytes) return Shape::kPieces;
    if (field.row_bytes % 8) return Shape::kScatter;
    if (rows_apart(kPieceBytes / field.unit, field.unit)) return Shape::kTile;
    const bool woven =
        field.unit == 1 && rows_apart(4, 1) && evenly_spaced(field.units.data(), field.row_bytes, 4);
    return woven ? Shape::kWoven : Shape::kScatter;
}

uint32_t rows_in(Shape shape, uint32_t unit) {
    return shape == Shape::kTile                             ? kPieceBytes / unit
           : shape == Shape::kFour || shape == Shape::kWoven ? 4
                                                             : 1;
}

// The first field that lies the same distance from this one in every slice of every layer of the geometry.
size_t anchor_of(const LayerSpec& layer, const Geometry& geometry, size_t f) {
    for (size_t g = 0; g < f; ++g) {
        const auto &a = geometry.fields[f].rows, &b = geometry.fields[g].rows;
        bool together = distance_in_page(layer[g], layer[f]).has_value();
        for (size_t row = 0; together && row < a.size(); row += geometry.slice_rows)
            together = a[row] == b[row];
        if (together) return anchor_of(layer, geometry, g);
    }
    return f;
}

// The rows of the fields that have this anchor, in memory order.
std::vector<Stop> rows_of(const LayerSpec& layer, const Geometry& geometry, size_t anchor) {
    std::vector<Stop> stops;
    uint32_t owner = 0;
    for (size_t f = 0; f < layer.size(); owner += geometry.fields[f++].heads.size()) {
        if (anchor_of(layer, geometry, f) != anchor) continue;
        const Field& field = geometry.fields[f];
        const size_t loop = first_alike(geometry, f, true);
        for (uint32_t head = 0; head < field.heads.size(); ++head) {
            for (uint32_t row = 0, rows; row < geometry.slice_rows; row += rows) {
                const Shape shape = shape_at(field, row, geometry.slice_rows);
                rows = rows_in(shape, field.unit);
                const Step step{0, 0, rows * field.row_bytes, owner + head, row};
                stops.push_back(
                    {step, shape, f, loop, layer[f].address + field.heads[head] + field.rows[row]});
            }
        }
    }
    std::stable_sort(stops.begin(), stops.end(), [](auto& a, auto& b) { return a.address < b.address; });
    return stops;
}

// Their bytes in memory order, with neighbours joined where one test serves both.
std::vector<Run> runs_of(const Geometry& geometry, const std::vector<Stop>& stops) {
    std::vector<Run> runs, joined;
    for (const Stop& stop : stops) {
        const Field& field = geometry.fields[stop.field];
        const int64_t units = field.units.empty() ? 1 : field.row_bytes / field.unit;
        for (int64_t u = 0; u < units; ++u)
            runs.push_back(
                {stop.address + (units > 1 ? field.units[u] : 0), stop.step.bytes / units, stop.field});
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

std::vector<Stop> cut_up(const Geometry& geometry, const std::vector<Run>& runs) {
    std::vector<Stop> stops;
    for (const Run& run : runs) {
        const size_t loop = first_alike(geometry, run.field, false);
        for (int64_t at = 0; at < run.bytes; at += kMaxRunBytes) {
            const uint32_t bytes = std::min(run.bytes - at, kMaxRunBytes);
            stops.push_back({{0, 0, bytes, 0, 0}, Shape::kRun, run.field, loop, run.address + at});
        }
    }
    return stops;
}

// True if that changed the order.
bool gather_loops(std::vector<Stop>& stops) {
    const auto by_loop = [](const Stop& a, const Stop& b) {
        return std::tie(a.loop, a.shape) < std::tie(b.loop, b.shape);
    };
    bool changed = false;
    for (auto begin = stops.begin(), end = begin; begin != stops.end(); begin = end) {
        while (end != stops.end() && end->address - begin->address < kWindowBytes) ++end;
        changed |= !std::is_sorted(begin, end, by_loop);
        std::stable_sort(begin, end, by_loop);
    }
    return changed;
}

// While a step reads n bytes it prefetches the n that lie a fixed distance further on in memory order,
// running over into the next slice at the end.
void extend(Route& route, const Geometry& geometry, uint32_t anchor, uint64_t base, std::vector<Stop> stops,
            const std::vector<Run>& runs) {
    int64_t margin = gather_loops(stops) ? kWindowBytes : 0, bytes = 0;
    for (const Stop& stop : stops) {
        bytes += stop.step.bytes;
        // A reordered row touches its whole head at once, so stay a head ahead of it.
        const int64_t head_bytes = geometry.fields[stop.field].row_bytes * geometry.slice_rows;
        if (stop.shape >= Shape::kPieces) margin = std::max(margin, std::min(head_bytes, kMaxPrefetchBytes));
    }
    size_t run = 0;
    int64_t into = std::min(kPrefetchBytes + margin, bytes);
    for (Stop& stop : stops) {
        for (; into >= runs[run % runs.size()].bytes; ++run) into -= runs[run % runs.size()].bytes;
        stop.step.offset = stop.address - base;
        stop.step.ahead = runs[run % runs.size()].address - base + into;
        into += stop.step.bytes;

        const Step* step = &route.steps.emplace_back(stop.step);
        const Sweep sweep{&geometry.loops[stop.loop], step, step, anchor, run >= runs.size(), stop.shape};
        const auto kind = [](const Sweep& s) { return std::tie(s.loop, s.anchor, s.wraps, s.shape); };
        if (route.sweeps.empty() || kind(route.sweeps.back()) != kind(sweep)) route.sweeps.push_back(sweep);
        ++route.sweeps.back().end;
    }
}

}  // namespace

Route route_of(const LayerSpec& layer, const Geometry& geometry, bool by_rows) {
    std::vector<std::vector<Stop>> stops;
    std::vector<std::vector<Run>> runs;
    size_t count = 0;
    for (size_t anchor = 0; anchor < layer.size(); ++anchor) {
        const std::vector<Stop> rows = rows_of(layer, geometry, anchor);
        runs.push_back(runs_of(geometry, rows));
        stops.push_back(by_rows ? rows : cut_up(geometry, runs.back()));
        count += stops.back().size();
    }
    Route route;
    route.steps.reserve(count);  // so that they stay where the sweeps point
    for (size_t anchor = 0; anchor < layer.size(); ++anchor)
        extend(route, geometry, anchor, layer[anchor].address, stops[anchor], runs[anchor]);
    return route;
}

}  // namespace kvguard
