// Python's view of project.h. Tensors arrive as addresses, so this does not link to torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "project.h"

namespace py = pybind11;
using gpm::Index;
using Address = std::uintptr_t;

namespace {

// width, rank, transposed, packed, data, count, stride, dtype, mode, anchors
using JobRow = std::tuple<Index, Index, bool, Address, Address, Index, Index, int, int, Address>;

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const gpm::Kernels* kernels : gpm::supported_kernels()) names.emplace_back(kernels->name);
  return names;
}

Index packed_floats(const std::string& isa, Index width, Index rank, bool transposed) {
  return gpm::kernels_named(isa).packed_floats({width, rank, transposed});
}

void pack(const std::string& isa, Index width, Index rank, bool transposed, Address basis,
          Address packed) {
  gpm::kernels_named(isa).pack({width, rank, transposed}, reinterpret_cast<const float*>(basis),
                               reinterpret_cast<float*>(packed));
}

void run(const std::string& isa, const std::vector<JobRow>& rows, int threads) {
  std::vector<gpm::Job> jobs;
  jobs.reserve(rows.size());
  for (const auto& [width, rank, transposed, packed, data, count, stride, dtype, mode, anchors] : rows) {
    jobs.push_back({{width, rank, transposed},
                    reinterpret_cast<const float*>(packed),
                    reinterpret_cast<void*>(data),
                    count,
                    stride,
                    static_cast<gpm::Dtype>(dtype),
                    static_cast<gpm::Mode>(mode),
                    reinterpret_cast<float*>(anchors)});
  }
  gpm::run(gpm::kernels_named(isa), jobs, threads);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("instruction_sets", instruction_sets);
  module.def("packed_floats", packed_floats);
  module.def("pack", pack, without_gil);
  module.def("run", run, without_gil);
}
