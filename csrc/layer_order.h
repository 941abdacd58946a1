// Which layers to read side by side.
#pragma once

#include <vector>

#include "geometry.h"

namespace kvguard {

// A rank for each layer. Taken in that order, kStreams at a time, they get in each other's way least.
std::vector<size_t> layer_positions(const std::vector<LayerSpec>& layers);

}  // namespace kvguard
