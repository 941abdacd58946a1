// Compiles a layer's fields into the steps that read one slice of a block in memory order.
// Layers that differ only in their addresses share one Geometry.
#pragma once

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "loop_args.h"

namespace kvguard {

// Mirrors kvguard.layout.Kind. A width of 0 is an opaque byte.
struct Kind {
    uint32_t width, mask, nan_first, nan_last, inf;
    bool allow_neg_inf;

    auto tied() const { return std::tie(width, mask, nan_first, nan_last, inf, allow_neg_inf); }
    uint32_t bytes() const { return width ? width : 1; }
};

using Axes = std::vector<std::pair<int64_t, int64_t>>;  // (size, byte stride), most significant first

struct FieldSpec {
    uint64_t address;
    int64_t block_stride;
    Kind kind;
    uint32_t first_head;  // among the pool's heads
    Axes heads, rows, elements;
    std::vector<uint64_t> weights;  // per head

    auto geometry() const {
        return std::tuple_cat(kind.tied(), std::tie(block_stride, first_head, heads, rows, elements));
    }
};

using LayerSpec = std::vector<FieldSpec>;

// Returns how far `b` lies from `a`, if they share a block's page as interleaved K and V do.
std::optional<int64_t> distance_in_page(const FieldSpec& a, const FieldSpec& b);

struct Field {
    std::vector<int64_t> heads, rows;  // byte offsets
    std::vector<int64_t> units;        // byte offsets; empty where a row is contiguous
    uint32_t row_bytes, unit;
};

struct AccessOrder {
    std::vector<Step> steps;
    std::vector<Segment> segments;  // points into `steps`
};

class Geometry {
public:
    explicit Geometry(const LayerSpec& layer);
    Geometry(const Geometry&) = delete;  // `loops` points into `fields`

    std::vector<Field> fields;
    std::vector<FieldLoop> loops;
    AccessOrder by_rows;
    AccessOrder by_runs;    // for a whole slice and no digest, where rows do not matter
    int64_t slice_rows;     // rows that an access order covers; the rest of a long block repeats them
    size_t field_heads{};   // (field, head) pairs
    int64_t token_bytes{};  // over all fields and heads
};

}  // namespace kvguard
