// Chooses which layers to read side by side.
#pragma once

#include <vector>

#include "geometry.h"

namespace kvguard {

// Returns each layer's position in the order whose batches of kStreams layers collide least in the cache.
std::vector<size_t> layer_positions(const std::vector<LayerSpec>& layers);

}  // namespace kvguard
