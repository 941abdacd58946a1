// AMD's first-level cache tells the lines of a set apart by an 8-bit hash of address bits 12 to 27, and
// two with the same hash evict each other. Layers that lie a power of two apart, as allocators leave
// them, collide all the way through, which costs a fifth of the speed. On other CPUs any order will do.
#include "layer_order.h"

#include <algorithm>
#include <numeric>

#include "digest_keys.h"

namespace kvguard {
namespace {

constexpr size_t kCandidates = 32;
constexpr uint32_t kSampledOffsets = 16;

uint32_t line_hash(uint64_t address) {
    const uint32_t reversed = (address >> 27 & 1) | (address >> 25 & 2) | (address >> 23 & 4);
    return ((address >> 12) ^ reversed ^ (address >> 17 & 0xF8)) & 0xFF;
}

int collisions(uint64_t a, uint64_t b) {
    int count = 0;
    for (uint32_t i = 0; i < kSampledOffsets; ++i)
        count += line_hash(a + mix32(i)) == line_hash(b + mix32(i));
    return count;
}

}  // namespace

std::vector<size_t> layer_positions(const std::vector<LayerSpec>& layers) {
    std::vector<size_t> order(layers.size()), positions(layers.size());
    std::iota(order.begin(), order.end(), 0);
    for (size_t place = 0; place < order.size(); ++place) {
        size_t best = place;
        int fewest = INT32_MAX;
        for (size_t next = place; fewest && next < std::min(order.size(), place + kCandidates); ++next) {
            int count = 0;
            for (size_t member = place - place % kStreams; member < place; ++member)
                count += collisions(layers[order[member]][0].address, layers[order[next]][0].address);
            if (count < fewest) best = next, fewest = count;
        }
        std::swap(order[place], order[best]);
        positions[order[place]] = place;
    }
    return positions;
}

}  // namespace kvguard
