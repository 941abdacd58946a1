// Each instruction set's file includes this, and so gets loops of its own.
#pragma once

#include "checks.h"
#include "norm.h"
#include "nvfp4.h"

namespace kvguard {
namespace {

constexpr EngineLoops kEngineLoops = {flag, norm, nvfp4, logits};

}  // namespace
}  // namespace kvguard
