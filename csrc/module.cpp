// Defines kvguard.kernels._native. It takes addresses and strides and knows nothing of torch,
// so that one build works beside any engine's.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "engine/bindings.h"
#include "isa.h"
#include "plan.h"

namespace nb = nanobind;
using namespace kvguard;
using Integers = std::vector<int64_t>;

namespace {

nb::bytes packed(const std::vector<uint64_t>& sums) {
    return nb::bytes(sums.data(), sums.size() * sizeof(uint64_t));
}

nb::tuple scan(const Plan& plan, Integers blocks, Integers bounds, Integers layers, bool digest,
               Integers positions, int threads, uint64_t revoked) {
    const Job job{std::move(blocks), std::move(bounds), std::move(layers), std::move(positions),
                  (const std::atomic<uint8_t>*)revoked};
    FirstPass result;
    {
        nb::gil_scoped_release release;
        result = plan.scan(job, digest, threads);
    }
    return nb::make_tuple(result.suspects, packed(result.by_range), packed(result.by_layer));
}

std::vector<Hit> locate(const Plan& plan, Integers blocks, Integers bounds, Integers layers) {
    return plan.locate({std::move(blocks), std::move(bounds), std::move(layers)});
}

uint64_t plain_read(const std::string& isa, uint64_t table, size_t count, size_t bytes, int streams,
                    bool prefetch) {
    if (bytes % kLineBytes) throw nb::value_error("a plain read takes whole cache lines");
    return find_isa(isa).read({(const uint64_t*)table, count, bytes, streams, prefetch});
}

}  // namespace

NB_MODULE(_native, m) {
    // An engine's daemon threads may still hold a plan when the interpreter exits.
    nb::set_leak_warnings(false);
    const nb::call_guard<nb::gil_scoped_release> without_gil;

    nb::class_<Kind>(m, "Kind").def(nb::init<uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, bool>());
    nb::class_<FieldSpec>(m, "Field")
        .def(nb::init<uint64_t, int64_t, Kind, uint32_t, Axes, Axes, Axes, std::vector<uint64_t>>());
    nb::class_<Plan>(m, "Plan")
        .def("__init__",
             [](Plan* self, std::vector<LayerSpec> layers, int64_t num_blocks, const std::string& isa) {
                 new (self) Plan(std::move(layers), num_blocks, find_isa(isa));
             })
        .def("scan", scan)
        .def("locate", locate, without_gil);
    bind_engine(m);
    m.def("plain_read", plain_read, without_gil);
    m.def("isas", [] {
        std::vector<std::string> names;
        for (const Isa* isa : supported_isas()) names.push_back(isa->name);
        return names;
    });
}
