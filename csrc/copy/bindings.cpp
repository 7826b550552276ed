#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "../released_gil.h"
#include "finite.h"
#include "plan.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvpool;

namespace {

using View = nb::ndarray<uint8_t, nb::ndim<5>, nb::device::cpu>;
using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Table = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Offsets = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Spans = std::vector<std::tuple<int64_t, int64_t, int, uint32_t, uint32_t>>;
using FloatTypes = std::map<int64_t, std::tuple<int, uint32_t, uint32_t>>;
using Layers = std::vector<std::vector<std::tuple<View, int64_t, int64_t>>>;

std::vector<std::vector<Region>> regions_of(const Layers& layers) {
    std::vector<std::vector<Region>> result;
    for (const auto& layer : layers) {
        auto& regions = result.emplace_back();
        for (const auto& [view, offset, pitch] : layer) {
            if (view.shape(4) > 1 && view.stride(4) != 1)
                throw std::invalid_argument("A region is not contiguous in its width.");
            Region region{view.data(), {}, {}, offset, pitch};
            std::copy_n(view.shape_ptr(), 5, region.shape.begin());
            std::copy_n(view.stride_ptr(), 4, region.strides.begin());
            regions.push_back(region);
        }
    }
    return result;
}

struct OwningPlan {
    OwningPlan(const Layers& layers, int64_t blocks_per_object)
        : plan(regions_of(layers), blocks_per_object), views(layers) {}

    Plan plan;
    Layers views;  // keeps the cache alive
};

std::vector<int64_t> run(const OwningPlan& self, bool to_cache, Table blocks, Memory arena, Table offsets,
                         int64_t first_layer, int64_t stop_layer, int threads, Stores stores,
                         const FloatTypes& scanned) {
    std::map<int64_t, FloatType> types;
    for (const auto& [layer, type] : scanned) types[layer] = {std::get<0>(type), std::get<1>(type), std::get<2>(type)};
    if (blocks.shape_ptr()[1] != self.plan.blocks_per_object() || offsets.shape_ptr()[1] != self.plan.shards())
        throw std::invalid_argument("A chunk has the wrong number of blocks or objects.");
    // The tables are copied, so that no other thread can change them once they are checked.
    const Transfer transfer{to_cache,
                            {blocks.data(), blocks.data() + blocks.size()},
                            {offsets.data(), offsets.data() + offsets.size()},
                            arena.data(),
                            static_cast<int64_t>(arena.size()),
                            first_layer,
                            stop_layer,
                            threads,
                            stores,
                            types};
    kvpool::ReleasedGil unlocked;
    return self.plan.run(transfer);
}

std::vector<int64_t> scan(Memory arena, Offsets offsets, const Spans& given) {
    const std::vector<int64_t> objects(offsets.data(), offsets.data() + offsets.size());
    std::vector<FloatSpan> spans;
    for (const auto& [offset, size, value_bytes, mask, pattern] : given)
        spans.push_back({offset, size, {value_bytes, mask, pattern}});
    kvpool::ReleasedGil unlocked;
    return find_non_finite(arena.data(), static_cast<int64_t>(arena.size()), objects, spans);
}

}  // namespace

NB_MODULE(_copy, module) {
    nb::set_leak_warnings(false);
    nb::enum_<Stores>(module, "Stores")
        .value("PORTABLE", Stores::portable)
        .value("SSE2", Stores::sse2)
        .value("AVX2", Stores::avx2);
    module.def("available_stores", &available_stores);
    module.def("find_non_finite", &scan, "arena"_a.noconvert(), "offsets"_a, "spans"_a);
    nb::class_<OwningPlan>(module, "Plan")
        .def(nb::init<const Layers&, int64_t>(), "layers"_a.noconvert(), "blocks_per_object"_a)
        .def("run", &run, "to_cache"_a, "blocks"_a, "arena"_a.noconvert(), "offsets"_a, "first_layer"_a,
             "stop_layer"_a, "threads"_a, "stores"_a, "scanned"_a = FloatTypes());
}
