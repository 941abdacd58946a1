// Binds the engine-side ops. They run on the engine's thread, so they use OpenMP's threads as torch does.
#include "bindings.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "../isa.h"

namespace nb = nanobind;

namespace kvguard {
namespace {

// Less than this is not worth waking a thread for.
constexpr int64_t kElementsPerThread = 1 << 16;

using RowsTuple = std::array<int64_t, 6>;

Rows to_rows(const RowsTuple& x) { return {(void*)x[0], x[1], x[2], x[3], x[4], x[5]}; }

template <class Call>
void run_rows(void (*loop)(const Call&, int64_t, int64_t), const Call& call, int64_t threads) {
    const int64_t rows = call.x.tokens * call.x.groups;
    threads = std::min({threads, rows, rows * call.x.width / kElementsPerThread});
    if (threads < 2) return loop(call, 0, rows);
#pragma omp parallel for num_threads(threads)
    for (int64_t part = 0; part < threads; ++part)
        loop(call, rows * part / threads, rows * (part + 1) / threads);
}

}  // namespace

void bind_engine(nb::module_& module) {
    using Address = uint64_t;
    using Loops = const EngineLoops&;
    const nb::call_guard<nb::gil_scoped_release> without_gil;
    nb::class_<EngineLoops>(module, "EngineLoops")
        .def("__init__", [](EngineLoops* self, const std::string& isa) { *self = find_isa(isa).engine; })
        .def(
            "flag",
            [](Loops loops, int threads, RowsTuple x, int bytes, uint32_t flip, uint32_t mask,
               uint32_t first_bad, Address flags) {
                run_rows(loops.flag, {to_rows(x), bytes, flip, mask, first_bad, (uint8_t*)flags}, threads);
            },
            without_gil)
        .def(
            "norm",
            [](Loops loops, int threads, RowsTuple x, int dtype, Address residual, Address weight, float eps,
               int output, Address out, Address scales, int64_t block, Address flags) {
                run_rows(loops.norm,
                         {to_rows(x), dtype, (void*)residual, (void*)weight, eps, output, (void*)out,
                          (float*)scales, block, (uint8_t*)flags},
                         threads);
            },
            without_gil)
        .def(
            "nvfp4",
            [](Loops loops, int threads, RowsTuple x, int dtype, Address global_scale, bool swizzled,
               bool mask, Address out, Address scales, Address flags) {
                run_rows(loops.nvfp4,
                         {to_rows(x), dtype, (float*)global_scale, swizzled, mask, (uint8_t*)out,
                          (uint8_t*)scales, (uint8_t*)flags},
                         threads);
            },
            without_gil)
        .def(
            "logits",
            [](Loops loops, int threads, RowsTuple x, int dtype, Address requests, bool sanitise,
               Address flags, int64_t flag_stride) {
                run_rows(loops.logits,
                         {to_rows(x), dtype, (int64_t*)requests, sanitise, (uint8_t*)flags, flag_stride},
                         threads);
            },
            without_gil);
}

}  // namespace kvguard
