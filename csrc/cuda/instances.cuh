// The builds of the kernel. Each dtype's are compiled in a file of their own, in parallel.
#pragma once

#include "kernel.cuh"

namespace gpm::cuda {

struct Instance {
  const void* kernel;  // null if there is none
  int coefficient_bytes;
};

template <class T, int Rank, int Panel>
bool match(const Config& config, Instance& found) {
  using Rows = Tiling<T, false, Rank, Panel>;
  if (config.padded_rank != Rank || config.panel != Panel) return false;
  const auto kernel = config.transposed ? project_kernel<Tiling<T, true, Rank, Panel>> : project_kernel<Rows>;
  found.kernel = reinterpret_cast<const void*>(kernel);
  found.coefficient_bytes = Rows::kCoefficientBytes;
  return true;
}

// A warp's sums must fit its registers. gpm_fast/_backends/cuda/config.py has the same list.
template <class T>
Instance find_instance(const Config& config) {
  Instance found{};
  match<T, 16, 32>(config, found) || match<T, 32, 32>(config, found) || match<T, 64, 32>(config, found);
  if constexpr (std::is_same_v<T, float>) {
    match<T, 128, 16>(config, found);
  } else {
    match<T, 16, 16>(config, found) || match<T, 64, 64>(config, found) || match<T, 128, 32>(config, found);
  }
  return found;
}

Instance find_f32(const Config& config);
Instance find_bf16(const Config& config);
Instance find_f16(const Config& config);

}  // namespace gpm::cuda
