// Launches on the caller's device and stream. Nothing here waits for the device.
#include "check.cuh"
#include "instances.cuh"

namespace gpm::cuda {
namespace {

Instance instance_for(const Config& config) {
  const auto find = config.dtype == Dtype::f32 ? find_f32 : config.dtype == Dtype::bf16 ? find_bf16 : find_f16;
  const Instance instance = find(config);
  const bool can_run = (config.warps == kMostWarps || config.warps == kMostWarps / 2) && config.slots >= 1;
  if (!instance.kernel || !can_run) throw std::runtime_error("no kernel has this configuration");
  return instance;
}

}  // namespace

int shared_memory_limit(int device) {
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "cudaDeviceGetAttribute");
  return bytes;
}

void run(const Config& config, const std::vector<Layer>& layers, int device, void* stream) {
  const auto [kernel, coefficient_bytes] = instance_for(config);
  const int shared_bytes = coefficient_bytes + config.warps * config.slots * config.panel * kChunkBytes;
  allow_shared_memory(kernel, device);
  for_each_table(config, layers, [&, kernel = kernel](Table& table) {
    void* arguments[] = {&table};
    check(cudaLaunchKernel(kernel, dim3(table.first_panel[table.size]), dim3(32 * config.warps), arguments,
                           shared_bytes, static_cast<cudaStream_t>(stream)),
          "cudaLaunchKernel");
  });
}

}  // namespace gpm::cuda
