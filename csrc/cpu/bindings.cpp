// Python's view of project.h. Tensors arrive as addresses, so this does not link to torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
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
// the weight's restore, packed_bf16, group, seed, slack
using UpdateRow = std::tuple<JobRow, Address, std::size_t, std::optional<std::uint32_t>, float>;
// lr, beta1, beta2, eps, weight_decay, maximize
using GroupRow = std::tuple<double, double, double, double, double, bool>;

gpm::BasisShape shape_of(const ShapeRow& row) {
  const auto [width, rank, transposed, dtype] = row;
  return {width, rank, transposed, static_cast<gpm::Dtype>(dtype)};
}

gpm::Job job_of(const JobRow& row, Address data) {
  const auto& [shape, packed, count, stride, mode, anchors] = row;
  return {shape_of(shape), reinterpret_cast<const float*>(packed), reinterpret_cast<void*>(data), count, stride,
          static_cast<gpm::Mode>(mode), reinterpret_cast<float*>(anchors)};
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

void unpack(const std::string& isa, const ShapeRow& shape, Address packed, Address basis) {
  serving(isa, std::get<3>(shape))
      .unpack(shape_of(shape), reinterpret_cast<const float*>(packed), reinterpret_cast<float*>(basis));
}

void run(const std::string& isa, const std::vector<JobRow>& rows, const std::vector<Address>& data,
         int threads) {
  std::vector<gpm::Job> jobs;
  jobs.reserve(rows.size());
  for (const JobRow& row : rows) jobs.push_back(job_of(row, data.at(jobs.size())));
  gpm::run(gpm::kernels_named(isa), jobs, threads);
}

// `data` has the addresses of the weights, the gradients, the exp_avgs and the exp_avg_sqs.
void run_update(const std::string& isa, const std::string& name, const std::vector<UpdateRow>& rows,
                const std::array<std::vector<Address>, 4>& data, const std::vector<double>& steps,
                const std::vector<GroupRow>& groups, double grad_scale, bool restores, int threads) {
  const gpm::RuleKernel* rule = gpm::rule_named(gpm::kernels_named(isa), name);
  if (!rule) throw std::invalid_argument("there is no C++ kernel for " + name);
  std::vector<gpm::UpdateJob> jobs;
  jobs.reserve(rows.size());
  for (const auto& [restore, packed_bf16, group, seed, slack] : rows) {
    const std::size_t at = jobs.size();
    const auto [lr, beta1, beta2, eps, weight_decay, maximize] = groups.at(group);
    jobs.push_back({job_of(restore, data[0].at(at)), reinterpret_cast<const float*>(packed_bf16),
                    reinterpret_cast<const void*>(data[1].at(at)), reinterpret_cast<void*>(data[2].at(at)),
                    reinterpret_cast<void*>(data[3].at(at)), {lr, beta1, beta2, eps, weight_decay, maximize},
                    steps.at(at), grad_scale, seed, slack, restores});
  }
  gpm::run_update(gpm::kernels_named(isa), *rule, jobs, threads);
}

void add_gram(const std::string& isa, Address rows, int dtype, Index count, Index width, Index stride,
              Address factors, bool normalize, Address probe, Index columns, Address energies,
              Address coefficients, Address sums, Address gain, int threads) {
  const gpm::GramJob job{reinterpret_cast<const void*>(rows), static_cast<gpm::Dtype>(dtype), count, width, stride,
                         reinterpret_cast<const float*>(factors), normalize, reinterpret_cast<const float*>(probe),
                         columns, reinterpret_cast<float*>(energies), reinterpret_cast<float*>(coefficients),
                         reinterpret_cast<double*>(sums), *reinterpret_cast<const double*>(gain)};
  gpm::add_gram(gpm::kernels_named(isa), job, threads);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("instruction_sets", instruction_sets);
  module.def("serving", [](const std::string& isa, int dtype) { return serving(isa, dtype).name; });
  module.def("packed_floats", packed_floats);
  module.def("pack", pack, without_gil);
  module.def("unpack", unpack, without_gil);
  module.def("run", run, without_gil);
  module.def("has_rule", [](const std::string& isa, const std::string& name) {
    return gpm::rule_named(gpm::kernels_named(isa), name) != nullptr;
  });
  module.def("run_update", run_update, without_gil);
  module.def("add_gram", add_gram, without_gil);
}
