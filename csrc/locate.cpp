// Pass two counts and locates what pass one detected. It runs only after a hit, so it is kept simple.
#include <algorithm>
#include <cstring>

#include "plan.h"

namespace kvguard {
namespace {

struct Counts {
    int64_t nan = 0, inf = 0;
};

template <class Element>
void count_run(const uint8_t* at, size_t bytes, const Kind& kind, Counts& counts) {
    const Element mask = kind.mask, nan_first = kind.nan_first, nan_span = kind.nan_last - kind.nan_first;
    const Element inf_mask = kind.allow_neg_inf ? ~Element{} : mask, inf = kind.inf;
    uint32_t nans = 0, infs = 0;
    for (size_t i = 0; i < bytes / sizeof(Element); ++i) {
        Element x;
        std::memcpy(&x, at + i * sizeof x, sizeof x);
        nans += (Element)((x & mask) - nan_first) <= nan_span;
        infs += (x & inf_mask) == inf;
    }
    counts.nan += nans;
    counts.inf += kind.inf ? infs : 0;
}

template <class Element>
void count_row(const uint8_t* row, const Field& field, const Kind& kind, Counts& counts) {
    if (field.units.empty()) return count_run<Element>(row, field.row_bytes, kind, counts);
    for (size_t u = 0; u < field.row_bytes / field.unit; ++u)
        count_run<Element>(row + field.units[u], field.unit, kind, counts);
}

}  // namespace

std::vector<Hit> Plan::locate(const Job& job) const {
    validate(job);
    std::vector<Hit> hits;
    for (const int64_t layer : job.layers) {
        for (size_t f = 0; f < layers_[layer].size(); ++f) {
            const FieldSpec& spec = layers_[layer][f];
            const Field& field = geometries_[layer]->fields[f];
            if (spec.kind.width == 0) continue;
            const auto count = spec.kind.width == 1   ? count_row<uint8_t>
                               : spec.kind.width == 2 ? count_row<uint16_t>
                                                      : count_row<uint32_t>;
            int64_t last_place = -1;
            for (size_t r = 0; r < job.bounds.size(); r += 2) {
                for (int64_t token = job.bounds[r]; token < job.bounds[r + 1]; ++token) {
                    const int64_t place = token / block_rows_;
                    const uint64_t row = spec.address + job.blocks[place] * spec.block_stride +
                                         field.rows[token % block_rows_];
                    for (size_t head = 0; head < field.heads.size(); ++head) {
                        Counts counts;
                        count((const uint8_t*)(row + field.heads[head]), field, spec.kind, counts);
                        if (counts.nan + counts.inf == 0) continue;
                        if (place != last_place) hits.emplace_back(layer, f, place, 0, 0, token, head);
                        last_place = place;
                        std::get<3>(hits.back()) += counts.nan;
                        std::get<4>(hits.back()) += counts.inf;
                    }
                }
            }
        }
    }
    return hits;
}

}  // namespace kvguard
