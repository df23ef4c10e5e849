// Python's view of project.h. Tensors arrive as addresses, so this does not link to torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "project.h"

namespace py = pybind11;
using gpm::Index;
using Address = std::uintptr_t;

namespace {

// width, rank, transposed, dtype
using ShapeRow = std::tuple<Index, Index, bool, int>;
// shape, packed, count, stride, mode, anchors
using JobRow = std::tuple<ShapeRow, Address, Index, Index, int, Address>;

gpm::BasisShape shape_of(const ShapeRow& row) {
  const auto [width, rank, transposed, dtype] = row;
  return {width, rank, transposed, static_cast<gpm::Dtype>(dtype)};
}

const gpm::Kernels& serving(const std::string& isa, int dtype) {
  return gpm::kernels_named(isa).serving(static_cast<gpm::Dtype>(dtype));
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const gpm::Kernels* kernels : gpm::supported_kernels()) names.emplace_back(kernels->name);
  return names;
}

Index packed_floats(const std::string& isa, const ShapeRow& shape) {
  return serving(isa, std::get<3>(shape)).packed_floats(shape_of(shape));
}

void pack(const std::string& isa, const ShapeRow& shape, Address basis, Address packed) {
  serving(isa, std::get<3>(shape))
      .pack(shape_of(shape), reinterpret_cast<const float*>(basis), reinterpret_cast<float*>(packed));
}

void run(const std::string& isa, const std::vector<JobRow>& rows, const std::vector<Address>& data,
         int threads) {
  std::vector<gpm::Job> jobs;
  jobs.reserve(rows.size());
  for (const auto& [shape, packed, count, stride, mode, anchors] : rows) {
    jobs.push_back({shape_of(shape), reinterpret_cast<const float*>(packed),
                    reinterpret_cast<void*>(data.at(jobs.size())), count, stride,
                    static_cast<gpm::Mode>(mode), reinterpret_cast<float*>(anchors)});
  }
  gpm::run(gpm::kernels_named(isa), jobs, threads);
}

void add_moments(const std::string& isa, Address rows, int dtype, Index count, Index width, Index stride,
                 Address factors, bool normalize, Address probe, Index columns, Address energies,
                 Address coefficients, Address sums, Address gain, int threads) {
  const gpm::MomentJob job{reinterpret_cast<const void*>(rows), static_cast<gpm::Dtype>(dtype), count, width, stride,
                           reinterpret_cast<const float*>(factors), normalize, reinterpret_cast<const float*>(probe),
                           columns, reinterpret_cast<float*>(energies), reinterpret_cast<float*>(coefficients),
                           reinterpret_cast<double*>(sums), *reinterpret_cast<const double*>(gain)};
  gpm::add_moments(gpm::kernels_named(isa), job, threads);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("instruction_sets", instruction_sets);
  module.def("serving", [](const std::string& isa, int dtype) { return serving(isa, dtype).name; });
  module.def("packed_floats", packed_floats);
  module.def("pack", pack, without_gil);
  module.def("run", run, without_gil);
  module.def("add_moments", add_moments, without_gil);
}
