// Finds the instruction sets whose loops this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "loop_args.h"

namespace kvguard {

std::vector<const Isa*> supported_isas();  // the fastest first
const Isa& find_isa(const std::string& name);

}  // namespace kvguard
