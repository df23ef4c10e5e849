// As much of CUDA's runtime as the launchers in csrc/cuda call.
#pragma once

#include <cstddef>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

using cudaError_t = int;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = 0, cudaErrorInvalidValue = 1;
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct dim3 {
  explicit dim3(int x) : x(x) {}
  int x;
};

namespace twin {
cudaError_t launch(const void* kernel, int blocks, int threads, std::size_t shared_bytes, void* stream,
                   const std::function<void()>& body);
}

inline const char* cudaGetErrorString(cudaError_t) { return "the twin's error"; }
inline cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidValue : cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value);

// The kernel's one parameter is large and constant, so threads share it.
inline cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                    std::size_t shared_bytes, cudaStream_t stream) {
  const auto entry = reinterpret_cast<void (*)(const void*)>(const_cast<void*>(kernel));
  return twin::launch(kernel, grid.x, block.x, shared_bytes, stream, [=] { entry(arguments[0]); });
}
