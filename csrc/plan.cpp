#include "plan.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>
#include <stdexcept>
#include <system_error>

#include "digest_keys.h"
#include "layer_order.h"
#include "scan_thread.h"

namespace kvguard {
namespace {

// Starting a thread costs as much as reading about half a MiB.
constexpr int64_t kBytesPerThread = 8 << 20;
constexpr int64_t kTasksPerThread = 16;

bool same_geometry(const LayerSpec& a, const LayerSpec& b) {
    if (a.size() != b.size()) return false;
    for (size_t f = 0; f < a.size(); ++f) {
        if (a[f].geometry() != b[f].geometry()) return false;
        for (size_t g = 0; g < f; ++g)
            if (distance_in_page(a[g], a[f]) != distance_in_page(b[g], b[f])) return false;
    }
    return true;
}

// Eight layers spread the fixed work of a short row better, where the registers can hold their sums.
// Otherwise four are faster.
int streams_for(const Geometry& geometry, const Isa& isa) {
    const auto is_short = [](const FieldLoop& loop) { return loop.row_bytes < kLineBytes; };
    return std::any_of(geometry.loops.begin(), geometry.loops.end(), is_short) ? isa.most_streams : 4;
}

}  // namespace

Plan::Plan(std::vector<LayerSpec> layers, int64_t num_blocks, const Isa& isa)
    : layers_(std::move(layers)), positions_(layer_positions(layers_)), num_blocks_(num_blocks), isa_(isa) {
    size_t longest_row = 0;
    for (const LayerSpec& layer : layers_) {
        const size_t match =
            std::find_if(layers_.begin(), layers_.end(),
                         [&](const LayerSpec& other) { return same_geometry(layer, other); }) -
            layers_.begin();
        geometries_.push_back(match < geometries_.size() ? geometries_[match]
                                                         : std::make_shared<const Geometry>(layer));
        for (size_t f = 0; f < layer.size(); ++f) {
            const Field& field = geometries_.back()->fields[f];
            heads_ = std::max(heads_, layer[f].first_head + field.heads.size());
            longest_row = std::max<size_t>(longest_row, field.row_bytes);
        }
    }
    block_rows_ = geometries_.at(0)->fields[0].rows.size();

    for (uint32_t word = 0; word < (longest_row + kMaxVectorBytes) / 4 + 2; word += 2) {
        const auto lane = {mix32((word + 1) * kWordKeyStep) | 1, mix32((word + 2) * kWordKeyStep) | 1};
        word_keys_.insert(word_keys_.end(), lane);
        tile_keys_.insert(tile_keys_.end(), lane);
        tile_keys_.insert(tile_keys_.end(), lane);
    }
}

// KVPool has checked the same, with better messages. This keeps a bug there from becoming a crash.
void Plan::validate(const Job& job) const {
    const auto within = [](const std::vector<int64_t>& values, int64_t limit) {
        return std::all_of(values.begin(), values.end(),
                           [&](int64_t value) { return value >= 0 && value < limit; });
    };
    bool valid = job.bounds.size() % 2 == 0 && std::is_sorted(job.bounds.begin(), job.bounds.end()) &&
                 within(job.bounds, job.blocks.size() * block_rows_ + 1) && within(job.blocks, num_blocks_) &&
                 within(job.layers, layers_.size()) &&
                 (job.positions.empty() || job.positions.size() == job.blocks.size());
    for (size_t i = 0; valid && i < job.bounds.size(); i += 2) valid = job.bounds[i] < job.bounds[i + 1];
    if (!valid) throw std::invalid_argument("the blocks, token ranges or layers do not fit this pool");
}

FirstPass Plan::scan(const Job& job, bool digest, int max_threads) const {
    validate(job);
    ScanThread own(*this, job, digest);
    if (job.bounds.empty() || job.layers.empty()) return std::move(own.result);

    std::vector<LayerBatch> batches, filling;
    int64_t token_bytes = 0;
    std::vector<size_t> places(job.layers.size());
    std::iota(places.begin(), places.end(), 0);
    std::sort(places.begin(), places.end(),
              [&](size_t a, size_t b) { return positions_[job.layers[a]] < positions_[job.layers[b]]; });
    for (const size_t place : places) {
        const Geometry* geometry = geometries_[job.layers[place]].get();
        token_bytes += geometry->token_bytes;
        auto batch = std::find_if(filling.begin(), filling.end(),
                                  [&](const LayerBatch& b) { return b.geometry == geometry; });
        if (batch == filling.end()) batch = filling.insert(batch, {geometry, 0, {}});
        batch->members[batch->streams++] = place;
        if (batch->streams == streams_for(*geometry, isa_)) batches.push_back(*batch), batch->streams = 0;
    }
    for (LayerBatch& rest : filling) {
        while (rest.streams) {
            LayerBatch part{rest.geometry, rest.streams >= 4 ? 4 : 1, {}};
            rest.streams -= part.streams;
            std::copy_n(rest.members + rest.streams, part.streams, part.members);
            batches.push_back(part);
        }
    }

    const int64_t first = job.bounds.front() / block_rows_,
                  blocks = (job.bounds.back() - 1) / block_rows_ + 1 - first;
    const int64_t bytes = token_bytes * (job.bounds.back() - job.bounds.front());
    const int64_t threads = std::max<int64_t>(1, std::min<int64_t>(bytes / kBytesPerThread, max_threads));
    const int64_t cuts =
        threads == 1 ? 1 : std::min<int64_t>(blocks, threads * kTasksPerThread / batches.size() + 1);
    std::atomic<int64_t> next{0};
    const auto work = [&](ScanThread& thread) {
        const auto edge = [&](int64_t cut) { return (first + blocks * cut / cuts) * block_rows_; };
        for (int64_t task; (task = next++) < (int64_t)batches.size() * cuts;)
            thread.run(batches[task / cuts], edge(task % cuts), edge(task % cuts + 1));
        return std::move(thread.result);
    };

    // Threads live for one call: nothing spins beside the engine between calls, and fork() stays safe.
    std::vector<std::future<FirstPass>> helpers;
    try {
        while ((int64_t)helpers.size() + 1 < threads)
            helpers.push_back(std::async(std::launch::async, [&] {
                ScanThread thread(*this, job, digest);
                return work(thread);
            }));
    } catch (const std::system_error&) {
        // No more threads can start, so those that did take all the tasks.
    }
    FirstPass all = work(own);
    for (auto& helper : helpers) {
        const FirstPass part = helper.get();
        all.suspects.insert(all.suspects.end(), part.suspects.begin(), part.suspects.end());
        for (size_t i = 0; i < part.by_range.size(); ++i) all.by_range[i] += part.by_range[i];
        for (size_t i = 0; i < part.by_layer.size(); ++i) all.by_layer[i] += part.by_layer[i];
    }
    std::sort(all.suspects.begin(), all.suspects.end());
    all.suspects.erase(std::unique(all.suspects.begin(), all.suspects.end()), all.suspects.end());
    return all;
}

}  // namespace kvguard
