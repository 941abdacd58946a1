#include "plan.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>
#include <stdexcept>
#include <system_error>

#include "company.h"
#include "mix.h"

namespace kvguard {
namespace {

// Starting a thread costs as much as reading about half a MiB.
constexpr int64_t kBytesPerThread = 8 << 20;
constexpr int64_t kSharesPerThread = 16;
constexpr uint32_t kWordKeyStep = 0x9E3779B9, kRowKeyStart = 0x6A09E667;

bool alike(const LayerSpec& a, const LayerSpec& b) {
    if (a.size() != b.size()) return false;
    for (size_t f = 0; f < a.size(); ++f) {
        if (a[f].geometry() != b[f].geometry()) return false;
        for (size_t g = 0; g < f; ++g)
            if (distance_in_page(a[g], a[f]) != distance_in_page(b[g], b[f])) return false;
    }
    return true;
}

}  // namespace

// Layers that are read side by side.
struct Plan::Batch {
    const Geometry* geometry;
    int streams;
    size_t members[kStreams];  // places in the job's layers
};

// One thread's share of pass one.
class Plan::Worker {
public:
    Worker(const Plan& plan, const Job& job, bool digest) : plan_(plan), job_(job), digest_(digest) {
        if (!digest) return;
        result.by_range.resize(plan.heads_ * job.bounds.size() / 2);
        result.by_layer.resize(plan.heads_ * job.layers.size());
    }

    // Reads the job's tokens in [begin, end), which are block boundaries.
    void run(const Batch& batch, int64_t begin, int64_t end) {
        prepare(batch);
        bool hit = false;
        for (int64_t first = next_slice(batch, begin); first < end;) {
            const int64_t rows =
                std::min(batch.geometry->slice_rows, plan_.block_rows_ - first % plan_.block_rows_);
            const int64_t next = next_slice(batch, first + rows);
            point_at(batch, first, next < end ? next : first);
            hit |= read_slice(batch, first, rows);
            first = next;
        }
        drain(batch);
        for (int s = 0; hit && s < batch.streams; ++s)
            result.suspects.push_back(job_.layers[batch.members[s]]);
    }

    FirstPass result;

private:
    const LayerSpec& layer(const Batch& batch, int stream) const {
        return plan_.layers_[job_.layers[batch.members[stream]]];
    }

    void prepare(const Batch& batch) {
        const Geometry& geometry = *batch.geometry;
        bases_.resize(geometry.fields.size() * kStreams);
        to_next_.resize(geometry.fields.size());
        slots_.resize(geometry.slice_rows);
        row_keys_.resize(2 * geometry.slice_rows);
    }

    // An odd answer means that the token is inside a range; half of it is that range, or the next one.
    size_t bounds_up_to(int64_t token) const {
        return std::upper_bound(job_.bounds.begin(), job_.bounds.end(), token) - job_.bounds.begin();
    }

    // The first token of the first slice, from `token` on, that has something to read.
    int64_t next_slice(const Batch& batch, int64_t token) const {
        const size_t passed = bounds_up_to(token);
        if (passed == job_.bounds.size()) return INT64_MAX;
        if (passed % 2 == 0) token = job_.bounds[passed];
        return token - token % plan_.block_rows_ % batch.geometry->slice_rows;
    }

    void point_at(const Batch& batch, int64_t token, int64_t next) {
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

    bool read_slice(const Batch& batch, int64_t first, int64_t rows) {
        const Geometry& geometry = *batch.geometry;
        const size_t ranges = job_.bounds.size() / 2, first_range = bounds_up_to(first) / 2;
        std::fill(slots_.begin(), slots_.end(), -1);
        size_t used = 0;
        int64_t rows_read = 0;
        for (size_t r = first_range; r < ranges && job_.bounds[2 * r] < first + rows; ++r, ++used) {
            const int64_t begin = std::max<int64_t>(job_.bounds[2 * r] - first, 0);
            const int64_t end = std::min(job_.bounds[2 * r + 1] - first, rows);
            std::fill(slots_.begin() + begin, slots_.begin() + end, used * geometry.owners);
            rows_read += end - begin;
        }
        // A scan with no digest goes by rows only in a request's last block, and drops the sums.
        const bool by_rows = digest_ || rows_read < geometry.slice_rows;
        if (by_rows) {
            if (first_range != first_range_) drain(batch);
            first_range_ = first_range;
            used_ = std::max(used_, used);
            if (sums_.size() < used * geometry.owners) sums_.resize(used * geometry.owners);
            for (uint32_t i = 0; i < 2 * rows; ++i)
                row_keys_[i] = mix32((uint32_t)(2 * first) + i + kRowKeyStart) | 1;
        }
        const Route& route = by_rows ? geometry.by_rows : geometry.by_runs;
        return plan_.isa_.walk({route.sweeps.data(), route.sweeps.size(), batch.streams, bases_.data(),
                                to_next_.data(), slots_.data(), row_keys_.data(), plan_.word_keys_.data(),
                                plan_.tile_keys_.data(), sums_.data()});
    }

    // Moves the running sums into the result.
    void drain(const Batch& batch) {
        const size_t ranges = job_.bounds.size() / 2;
        Sums* sums = sums_.data();
        for (size_t slot = 0; digest_ && slot < used_; ++slot) {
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
                    result.by_range[head * ranges + first_range_ + slot] += all;
                }
            }
        }
        used_ = 0;
    }

    const Plan& plan_;
    const Job& job_;
    const bool digest_;
    std::vector<const uint8_t*> bases_;
    std::vector<int32_t> slots_;
    std::vector<int64_t> to_next_;
    std::vector<uint32_t> row_keys_;
    std::vector<Sums> sums_;  // [slot][owner], where slot 0 is `first_range_`
    size_t first_range_ = 0, used_ = 0;
};

Plan::Plan(std::vector<LayerSpec> layers, int64_t num_blocks, const Isa& isa)
    : layers_(std::move(layers)), ranks_(reading_ranks(layers_)), num_blocks_(num_blocks), isa_(isa) {
    size_t longest_row = 0;
    for (const LayerSpec& layer : layers_) {
        const size_t twin = std::find_if(layers_.begin(), layers_.end(),
                                         [&](const LayerSpec& other) { return alike(layer, other); }) -
                            layers_.begin();
        geometries_.push_back(twin < geometries_.size() ? geometries_[twin]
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

// KVPool has checked the same, with better messages. This is what keeps a slip there from being a crash.
void Plan::check(const Job& job) const {
    const auto within = [](const std::vector<int64_t>& values, int64_t limit) {
        return std::all_of(values.begin(), values.end(),
                           [&](int64_t value) { return value >= 0 && value < limit; });
    };
    bool sound = job.bounds.size() % 2 == 0 && std::is_sorted(job.bounds.begin(), job.bounds.end()) &&
                 within(job.bounds, job.blocks.size() * block_rows_ + 1) && within(job.blocks, num_blocks_) &&
                 within(job.layers, layers_.size());
    for (size_t i = 0; sound && i < job.bounds.size(); i += 2) sound = job.bounds[i] < job.bounds[i + 1];
    if (!sound) throw std::invalid_argument("the blocks, token ranges or layers do not fit this pool");
}

FirstPass Plan::scan(const Job& job, bool digest, int max_threads) const {
    check(job);
    Worker own(*this, job, digest);
    if (job.bounds.empty() || job.layers.empty()) return std::move(own.result);

    std::vector<Batch> batches, filling;
    int64_t token_bytes = 0;
    std::vector<size_t> places(job.layers.size());
    std::iota(places.begin(), places.end(), 0);
    std::sort(places.begin(), places.end(),
              [&](size_t a, size_t b) { return ranks_[job.layers[a]] < ranks_[job.layers[b]]; });
    for (const size_t place : places) {
        const Geometry* geometry = geometries_[job.layers[place]].get();
        token_bytes += geometry->token_bytes;
        auto batch = std::find_if(filling.begin(), filling.end(),
                                  [&](const Batch& b) { return b.geometry == geometry; });
        if (batch == filling.end()) batch = filling.insert(batch, {geometry, 0, {}});
        batch->members[batch->streams++] = place;
        if (batch->streams == kStreams) batches.push_back(*batch), batch->streams = 0;
    }
    for (Batch& rest : filling) {
        while (rest.streams) {
            Batch part{rest.geometry, rest.streams >= 4 ? 4 : 1, {}};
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
        threads == 1 ? 1 : std::min<int64_t>(blocks, threads * kSharesPerThread / batches.size() + 1);
    std::atomic<int64_t> next{0};
    const auto work = [&](Worker& worker) {
        const auto edge = [&](int64_t cut) { return (first + blocks * cut / cuts) * block_rows_; };
        for (int64_t share; (share = next++) < (int64_t)batches.size() * cuts;)
            worker.run(batches[share / cuts], edge(share % cuts), edge(share % cuts + 1));
        return std::move(worker.result);
    };

    // Threads live for one call: nothing spins beside the engine between calls, and fork() stays safe.
    std::vector<std::future<FirstPass>> helpers;
    try {
        while ((int64_t)helpers.size() + 1 < threads)
            helpers.push_back(std::async(std::launch::async, [&] {
                Worker worker(*this, job, digest);
                return work(worker);
            }));
    } catch (const std::system_error&) {
        // Out of threads: those that did start take all the shares.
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
