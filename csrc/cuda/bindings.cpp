// Python's view of project.h. Tensors arrive as addresses, so this does not link to torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "project.h"

namespace py = pybind11;
using namespace gpm::cuda;
using Address = std::uintptr_t;

namespace {

// dtype, transposed, padded rank, panel, warps, slots, cluster, clusters
using ConfigRow = std::tuple<int, bool, int, int, int, int, int, int>;
// position among the call's addresses, packed, anchors, stride, count, width, gain, rank, mode, aligned
using LayerRow = std::tuple<std::size_t, Address, Address, std::int64_t, int, int, float, std::uint8_t, int, bool>;

Config config_of(const ConfigRow& row) {
  return std::apply([](int dtype, auto... others) { return Config{static_cast<Dtype>(dtype), others...}; }, row);
}

void run_rows(const ConfigRow& row, const std::vector<LayerRow>& rows, const std::vector<Address>& data,
              int device, Address stream) {
  std::vector<Layer> layers;
  layers.reserve(rows.size());
  for (const auto& [position, packed, anchors, stride, count, width, gain, rank, mode, aligned] : rows) {
    layers.push_back({reinterpret_cast<void*>(data.at(position)), reinterpret_cast<const void*>(packed),
                      reinterpret_cast<float*>(anchors), stride, count, width, gain, rank, static_cast<Mode>(mode),
                      aligned});
  }
  const Config config = config_of(row);
  (config.cluster ? run_clusters : run)(config, layers, device, reinterpret_cast<void*>(stream));
}

void add_gram_at(Address rows, int dtype, int count, int width, std::int64_t stride, Address factors, bool normalize,
                 Address probe, int columns, Address energies, Address coefficients, Address sums, Address gain,
                 int device, Address stream) {
  const GramJob job{reinterpret_cast<const void*>(rows), static_cast<Dtype>(dtype), count, width, stride,
                    reinterpret_cast<const float*>(factors), normalize, reinterpret_cast<const float*>(probe),
                    columns, reinterpret_cast<float*>(energies), reinterpret_cast<float*>(coefficients),
                    reinterpret_cast<double*>(sums), reinterpret_cast<const double*>(gain)};
  add_gram(job, device, reinterpret_cast<void*>(stream));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("shared_memory_limit", shared_memory_limit);
  module.def("resident_clusters",
             [](const ConfigRow& row, int device) { return resident_clusters(config_of(row), device); });
  module.def("run", run_rows, py::call_guard<py::gil_scoped_release>());
  module.def("add_gram", add_gram_at, py::call_guard<py::gil_scoped_release>());
}
