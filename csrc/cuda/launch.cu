// Fills the table and launches on the caller's device and stream. Nothing here waits for the device.
#include <climits>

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
  check(cudaSetDevice(device), "cudaSetDevice");
  // Always the limit, so that threads with different needs cannot lower it under each other.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_memory_limit(device)),
        "cudaFuncSetAttribute");

  Table table{};
  table.warps = config.warps;
  table.slots = config.slots;
  for (auto layer = layers.begin(); layer != layers.end();) {
    int blocks = 0;
    for (table.size = 0; layer != layers.end() && table.size < kTableLayers; ++layer, ++table.size) {
      const int panels = (layer->count - 1) / config.panel + 1;
      if (panels > INT_MAX - blocks) break;
      table.layers[table.size] = *layer;
      table.first_block[table.size] = blocks;
      blocks += panels;
    }
    void* arguments[] = {&table};
    check(cudaLaunchKernel(kernel, dim3(blocks), dim3(32 * config.warps), arguments, shared_bytes,
                           static_cast<cudaStream_t>(stream)),
          "cudaLaunchKernel");
  }
}

}  // namespace gpm::cuda
