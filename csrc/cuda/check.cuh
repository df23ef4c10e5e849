// Every call of CUDA's runtime goes through this.
#pragma once

#include <stdexcept>
#include <string>

#include "ptx.cuh"

namespace gpm::cuda {

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(status));
}

}  // namespace gpm::cuda
