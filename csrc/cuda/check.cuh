// Every call of CUDA's runtime goes through this.
#pragma once

#include <stdexcept>
#include <string>

#include "project.h"
#include "ptx.cuh"

namespace gpm::cuda {

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(status));
}

// Selects the device. The limit is always the chip's, so that threads with different needs cannot lower it.
inline void allow_shared_memory(const void* kernel, int device) {
  check(cudaSetDevice(device), "cudaSetDevice");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_memory_limit(device)),
        "cudaFuncSetAttribute");
}

}  // namespace gpm::cuda
