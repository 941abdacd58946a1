// The order in which pass one reads a slice, and what it prefetches on the way.
#pragma once

#include "geometry.h"

namespace kvguard {

AccessOrder build_access_order(const LayerSpec& layer, const Geometry& geometry, bool by_rows);

}  // namespace kvguard
