// Cuts a job's blocks and ranges into slices for the inner loops, and adds their sums to the result.
#pragma once

#include <algorithm>

#include "digest_keys.h"
#include "plan.h"

namespace kvguard {

// The layers of a batch are read side by side.
struct Plan::LayerBatch {
    const Geometry* geometry;
    int streams;
    size_t members[kStreams];  // indices into the job's layers
};

// Runs one thread's share of pass one.
class Plan::ScanThread {
public:
    ScanThread(const Plan& plan, const Job& job, bool digest) : plan_(plan), job_(job), digest_(digest) {
        if (!digest) return;
        result.by_range.resize(plan.heads_ * job.bounds.size() / 2);
        result.by_layer.resize(plan.heads_ * job.layers.size());
    }

    // Reads the job's tokens in [begin, end), which are block boundaries.
    void run(const LayerBatch& batch, int64_t begin, int64_t end) {
        prepare(batch);
        bool hit = false;
        for (int64_t first = next_slice(batch, begin); first < end;) {
            if (job_.revoked && job_.revoked->load(std::memory_order_relaxed)) break;
            const int64_t rows =
                std::min(batch.geometry->slice_rows, plan_.block_rows_ - first % plan_.block_rows_);
            const int64_t next = next_slice(batch, first + rows);
            set_bases(batch, first, next < end ? next : first);
            hit |= read_slice(batch, first, rows);
            first = next;
        }
        drain(batch);
        for (int s = 0; hit && s < batch.streams; ++s)
            result.suspects.push_back(job_.layers[batch.members[s]]);
    }

    FirstPass result;

private:
    const LayerSpec& layer(const LayerBatch& batch, int stream) const {
        return plan_.layers_[job_.layers[batch.members[stream]]];
    }

    void prepare(const LayerBatch& batch) {
        const Geometry& geometry = *batch.geometry;
        bases_.resize(geometry.fields.size() * kStreams);
        to_next_.resize(geometry.fields.size());
        sum_index_.resize(geometry.slice_rows);
        row_keys_.resize(2 * geometry.slice_rows);
    }

    // An odd count means that the token is inside a range. Half the count indexes that range, or the next.
    size_t bounds_up_to(int64_t token) const {
        return std::upper_bound(job_.bounds.begin(), job_.bounds.end(), token) - job_.bounds.begin();
    }

    // Returns the first token of the first slice, from `token` on, that has something to read.
    int64_t next_slice(const LayerBatch& batch, int64_t token) const {
        const size_t passed = bounds_up_to(token);
        if (passed == job_.bounds.size()) return INT64_MAX;
        if (passed % 2 == 0) token = job_.bounds[passed];
        return token - token % plan_.block_rows_ % batch.geometry->slice_rows;
    }

    void set_bases(const LayerBatch& batch, int64_t token, int64_t next) {
        const auto& fields = batch.geometry->fields;
        const int64_t rows = plan_.block_rows_, block = job_.blocks[token / rows],
                      next_block = job_.blocks[next / rows];
        for (size_t f = 0; f < fields.size(); ++f) {
            const int64_t stride = layer(batch, 0)[f].block_stride,
                          at = block * stride + fields[f].rows[token % rows];
            to_next_[f] = next_block * stride + fields[f].rows[next % rows] - at;
            for (int s = 0; s < batch.streams; ++s)
                bases_[f * kStreams + s] = (const uint8_t*)(layer(batch, s)[f].address + at);
        }
    }

    bool read_slice(const LayerBatch& batch, int64_t first, int64_t rows) {
        const Geometry& geometry = *batch.geometry;
        const size_t ranges = job_.bounds.size() / 2, first_range = bounds_up_to(first) / 2;
        std::fill(sum_index_.begin(), sum_index_.end(), -1);
        size_t used = 0;
        int64_t rows_read = 0;
        for (size_t r = first_range; r < ranges && job_.bounds[2 * r] < first + rows; ++r, ++used) {
            const int64_t begin = std::max<int64_t>(job_.bounds[2 * r] - first, 0);
            const int64_t end = std::min(job_.bounds[2 * r + 1] - first, rows);
            std::fill(sum_index_.begin() + begin, sum_index_.begin() + end, used * geometry.field_heads);
            rows_read += end - begin;
        }
        // A scan with no digest goes by rows only in a request's last block, and drops the sums.
        const bool by_rows = digest_ || rows_read < geometry.slice_rows;
        if (by_rows) {
            if (first_range != first_range_) drain(batch);
            first_range_ = first_range;
            used_ = std::max(used_, used);
            if (sums_.size() < used * geometry.field_heads) sums_.resize(used * geometry.field_heads);
            const int64_t size = plan_.block_rows_;
            const int64_t keyed =
                job_.positions.empty() ? first : job_.positions[first / size] * size + first % size;
            for (uint32_t i = 0; i < 2 * rows; ++i)
                row_keys_[i] = mix32((uint32_t)(2 * keyed) + i + kRowKeyStart) | 1;
        }
        const AccessOrder& order = by_rows ? geometry.by_rows : geometry.by_runs;
        return plan_.isa_.scan({order.segments.data(), order.segments.size(), batch.streams, bases_.data(),
                                to_next_.data(), sum_index_.data(), row_keys_.data(), plan_.word_keys_.data(),
                                plan_.tile_keys_.data(), sums_.data()});
    }

    // Moves the running sums into the result.
    void drain(const LayerBatch& batch) {
        const size_t ranges = job_.bounds.size() / 2;
        Sums* sums = sums_.data();
        for (size_t range = 0; digest_ && range < used_; ++range) {
            for (size_t f = 0; f < batch.geometry->fields.size(); ++f) {
                const FieldSpec& spec = layer(batch, 0)[f];
                for (size_t h = 0, head = spec.first_head; h < spec.weights.size(); ++h, ++head) {
                    uint64_t totals[kStreams], all = 0;
                    plan_.isa_.drain(*sums++, batch.streams, totals);
                    for (int s = 0; s < batch.streams; ++s) {
                        const uint64_t weighted = totals[s] * layer(batch, s)[f].weights[h];
                        result.by_layer[batch.members[s] * plan_.heads_ + head] += weighted;
                        all += weighted;
                    }
                    result.by_range[head * ranges + first_range_ + range] += all;
                }
            }
        }
        used_ = 0;
    }

    const Plan& plan_;
    const Job& job_;
    const bool digest_;
    std::vector<const uint8_t*> bases_;
    std::vector<int32_t> sum_index_;
    std::vector<int64_t> to_next_;
    std::vector<uint32_t> row_keys_;
    std::vector<Sums> sums_;  // [range][field_head], where ranges count from `first_range_`
    size_t first_range_ = 0, used_ = 0;
};

}  // namespace kvguard
