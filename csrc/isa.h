// Which loops this processor can run.
#pragma once

#include <string>
#include <vector>

#include "walk.h"

namespace kvguard {

std::vector<const Isa*> supported_isas();  // the fastest first
const Isa& isa_named(const std::string& name);

}  // namespace kvguard
