// Computes the order in which pass one reads a slice, and what each step prefetches.
#pragma once

#include "geometry.h"

namespace kvguard {

AccessOrder build_access_order(const LayerSpec& layer, const Geometry& geometry, bool by_rows);

}  // namespace kvguard
