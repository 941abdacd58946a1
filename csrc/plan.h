// A Plan describes a pool to the CPU and runs the two passes over it. It is immutable, so any number of
// threads may use one at once. Its caller guarantees that the fields lie inside live memory.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "geometry.h"

namespace kvguard {

struct Job {
    std::vector<int64_t> blocks;  // the request's block table
    std::vector<int64_t> bounds;  // start, stop, start, stop, ...: the token ranges to read, ascending
    std::vector<int64_t> layers;
    // For each block, the place in a request at which it is digested. If empty, its place in `blocks`.
    std::vector<int64_t> positions = {};
    // Another thread may set this. Pass one then stops within a slice, and its result means nothing.
    const std::atomic<uint8_t>* revoked = nullptr;
};

struct FirstPass {
    std::vector<int64_t> suspects;   // layers; includes every one that holds a NaN or an Inf
    std::vector<uint64_t> by_range;  // [head][range]
    std::vector<uint64_t> by_layer;  // [job's layer][head]
};

// A Hit holds: layer, field, index in the block table, NaNs, Infs, first bad token, its first bad head.
using Hit = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>;

class Plan {
public:
    Plan(std::vector<LayerSpec> layers, int64_t num_blocks, const Isa& isa);

    FirstPass scan(const Job& job, bool digest, int max_threads) const;
    std::vector<Hit> locate(const Job& job) const;

private:
    struct LayerBatch;
    class ScanThread;

    void validate(const Job& job) const;

    std::vector<LayerSpec> layers_;
    std::vector<size_t> positions_;                            // per layer
    std::vector<std::shared_ptr<const Geometry>> geometries_;  // per layer
    std::vector<uint32_t> word_keys_, tile_keys_;
    int64_t num_blocks_, block_rows_;
    size_t heads_ = 0;
    const Isa& isa_;
};

}  // namespace kvguard
