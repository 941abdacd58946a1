#include "geometry.h"

#include <algorithm>
#include <numeric>

namespace kvguard {
namespace {

constexpr int64_t kMaxSliceRows = 128;
constexpr uint32_t kShortRowBytes = 16;
constexpr int64_t kPrefetchBytes = 512;
constexpr int64_t kMaxPrefetchBytes = 16384;

std::vector<int64_t> offsets_of(const Axes& axes) {
    std::vector<int64_t> offsets{0};
    for (const auto& [size, stride] : axes) {
        std::vector<int64_t> finer;
        finer.reserve(offsets.size() * size);
        for (const int64_t offset : offsets)
            for (int64_t i = 0; i < size; ++i) finer.push_back(offset + i * stride);
        offsets.swap(finer);
    }
    return offsets;
}

Field expand(const FieldSpec& spec) {
    Axes outer = spec.elements;
    int64_t run = spec.kind.bytes();
    for (; !outer.empty() && (outer.back().first == 1 || outer.back().second == run); outer.pop_back())
        run *= outer.back().first;
    Field field{offsets_of(spec.heads),
                offsets_of(spec.rows),
                {},
                (uint32_t)run,
                (uint32_t)std::gcd(run, kPieceBytes)};
    if (outer.empty()) return field;
    outer.emplace_back(run / field.unit, field.unit);
    field.units = offsets_of(outer);
    field.row_bytes = field.units.size() * field.unit;
    field.units.resize(field.units.size() + kMaxVectorBytes);
    return field;
}

FieldLoop loop_of(const Kind& kind, const Field& field) {
    FieldLoop loop{Test::kNone, 0, 0, field.row_bytes, field.unit, field.units.data()};
    if (kind.width == 0) return loop;
    const uint32_t sign = 1u << (8 * kind.width - 1);
    const uint32_t first_bad = kind.inf ? kind.inf : kind.nan_first;
    loop.test = kind.width == 1 ? Test::kMax8 : kind.width == 2 ? Test::kMax16 : Test::kMax32;
    if (kind.nan_first == sign) {  // fnuz
        loop.test = Test::kMin8;
    } else if (kind.mask & sign) {  // no sign bit
        loop.signed_max = sign - 1;
        loop.unsigned_max = first_bad - 1;
    } else {
        loop.signed_max = first_bad - 1;
        loop.unsigned_max = sign + (kind.allow_neg_inf ? kind.nan_first : first_bad) - 1;
    }
    return loop;
}

bool repeats_every(const Field& field, size_t period) {
    for (size_t row = period; row < field.rows.size(); ++row)
        if (field.rows[row] != field.rows[row - row % period] + field.rows[row % period]) return false;
    return true;
}

Shape shape_at(const Field& field, int64_t row, int64_t slice_rows) {
    if (field.units.empty()) return field.row_bytes <= kShortRowBytes ? Shape::kShort : Shape::kRow;
    if (field.unit == kPieceBytes) return Shape::kPieces;
    const int64_t tile_rows = kPieceBytes / field.unit;
    if (field.row_bytes % 8 || row + tile_rows > slice_rows) return Shape::kScatter;
    for (int64_t r = 1; r < tile_rows; ++r)
        if (field.rows[row + r] != field.rows[row] + r * field.unit) return Shape::kScatter;
    return Shape::kTile;
}

struct Run {
    uint64_t address;
    int64_t bytes;
    uint16_t field;
};

}  // namespace

Geometry::Geometry(const LayerSpec& layer) {
    for (const FieldSpec& spec : layer) fields.push_back(expand(spec));
    for (size_t f = 0; f < fields.size(); ++f) {
        loops.push_back(loop_of(layer[f].kind, fields[f]));
        token_bytes += fields[f].heads.size() * fields[f].row_bytes;
    }
    slice_rows = fields[0].rows.size();
    if (std::all_of(fields.begin(), fields.end(),
                    [](const Field& f) { return repeats_every(f, kMaxSliceRows); }))
        slice_rows = std::min(slice_rows, kMaxSliceRows);
    add_steps(layer);
    aim_prefetches(layer);
}

int64_t Geometry::bytes_of(const Step& step) const {
    const Field& field = fields[step.field];
    return (int64_t)field.row_bytes * (step.shape == Shape::kTile ? kPieceBytes / field.unit : 1);
}

void Geometry::add_steps(const LayerSpec& layer) {
    uint32_t seed = 0;
    for (uint16_t f = 0; f < fields.size(); ++f) {
        const Field& field = fields[f];
        for (uint32_t head = 0; head < field.heads.size(); ++head, ++seed) {
            for (uint32_t row = 0; row < slice_rows; row += bytes_of(steps.back()) / field.row_bytes) {
                const int64_t offset = field.heads[head] + field.rows[row];
                steps.push_back({offset, 0, seed, layer[f].first_head + head, row, f, 0,
                                 shape_at(field, row, slice_rows)});
            }
        }
    }
    std::stable_sort(steps.begin(), steps.end(), [&](const Step& a, const Step& b) {
        return layer[a.field].address + a.offset < layer[b.field].address + b.offset;
    });
}

// While a step reads n bytes it prefetches the n that lie a fixed distance further on in memory order,
// running over into the next slice at the end.
void Geometry::aim_prefetches(const LayerSpec& layer) {
    std::vector<Run> runs;
    int64_t distance = kPrefetchBytes;
    for (const Step& step : steps) {
        const Field& field = fields[step.field];
        const uint64_t address = layer[step.field].address + step.offset;
        const int64_t units = field.units.empty() ? 1 : field.row_bytes / field.unit;
        for (int64_t u = 0; u < units; ++u)
            runs.push_back(
                {address + (field.units.empty() ? 0 : field.units[u]), bytes_of(step) / units, step.field});
        // A reordered row touches its whole head at once, so stay a head ahead of it.
        if (units > 1)
            distance = std::max(distance, std::min(field.row_bytes * slice_rows, kMaxPrefetchBytes));
    }
    std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) { return a.address < b.address; });

    size_t run = 0;
    int64_t into = std::min(distance, token_bytes * slice_rows);
    for (Step& step : steps) {
        for (; into >= runs[run % runs.size()].bytes; ++run) into -= runs[run % runs.size()].bytes;
        const Run& target = runs[run % runs.size()];
        step.ahead = target.address - layer[target.field].address + into;
        step.ahead_base = target.field + (run < runs.size() ? 0 : fields.size());
        into += bytes_of(step);
    }
}

}  // namespace kvguard
