#include "geometry.h"

#include <algorithm>
#include <numeric>

#include "access_order.h"

namespace kvguard {
namespace {

constexpr int64_t kMaxSliceRows = 128;

std::vector<int64_t> expand_offsets(const Axes& axes) {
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
    Field field{expand_offsets(spec.heads),
                expand_offsets(spec.rows),
                {},
                (uint32_t)run,
                (uint32_t)std::gcd(run, kPieceBytes)};
    if (outer.empty()) return field;
    outer.emplace_back(run / field.unit, field.unit);
    field.units = expand_offsets(outer);
    field.row_bytes = field.units.size() * field.unit;
    field.units.resize(field.units.size() + kMaxVectorBytes);
    return field;
}

FieldLoop make_field_loop(const Kind& kind, const Field& field) {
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

}  // namespace

Geometry::Geometry(const LayerSpec& layer) {
    for (const FieldSpec& spec : layer) fields.push_back(expand(spec));
    for (size_t f = 0; f < fields.size(); ++f) {
        loops.push_back(make_field_loop(layer[f].kind, fields[f]));
        token_bytes += fields[f].heads.size() * fields[f].row_bytes;
        field_heads += fields[f].heads.size();
    }
    slice_rows = fields[0].rows.size();
    if (std::all_of(fields.begin(), fields.end(),
                    [](const Field& f) { return repeats_every(f, kMaxSliceRows); }))
        slice_rows = std::min(slice_rows, kMaxSliceRows);
    by_rows = build_access_order(layer, *this, true);
    by_runs = build_access_order(layer, *this, false);
}

std::optional<int64_t> distance_in_page(const FieldSpec& a, const FieldSpec& b) {
    const int64_t distance = b.address - a.address;
    if (a.block_stride != b.block_stride || std::abs(distance) >= a.block_stride) return {};
    return distance;
}

}  // namespace kvguard
