#pragma once

#include <nanobind/nanobind.h>

namespace kvguard {

void bind_engine(nanobind::module_& module);

}  // namespace kvguard
