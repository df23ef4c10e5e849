// The builds of the clusters' kernel, and their launches. Only this file is compiled for sm_90 alone.
#include "check.cuh"
#include "cluster_kernel.cuh"

namespace gpm::cuda {
namespace {

class ClusterLaunch {
 public:
  ClusterLaunch(const Config& config, int device, void* stream) {
    match<16>(config) || match<32>(config) || match<64>(config) || match<128>(config);
    const bool can_run = config.dtype != Dtype::f32 && !config.transposed && config.panel == kClusterPanel &&
                         config.slots <= kHeldChunks && config.warps <= kMostWarps;
    if (!kernel_ || !can_run) throw std::runtime_error("no kernel has this configuration");
    allow_shared_memory(kernel_, device);
    check(cudaFuncSetAttribute(kernel_, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "cudaFuncSetAttribute");
    size_.id = cudaLaunchAttributeClusterDimension;
    size_.val.clusterDim = {static_cast<unsigned>(config.cluster), 1, 1};
    launch_.gridDim = dim3(config.cluster);
    launch_.blockDim = dim3(kMostThreads);
    launch_.stream = static_cast<cudaStream_t>(stream);
    launch_.attrs = &size_;
    launch_.numAttrs = 1;
  }

  int resident() const {
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel_, &launch_), "cudaOccupancyMaxActiveClusters");
    return clusters;
  }

  void operator()(Table& table) {
    launch_.gridDim = dim3(table.config.clusters * table.config.cluster);
    void* arguments[] = {&table};
    check(cudaLaunchKernelExC(&launch_, kernel_, arguments), "cudaLaunchKernelExC");
  }

 private:
  template <int Rank>
  bool match(const Config& config) {
    if (config.padded_rank != Rank) return false;
    const auto kernel = config.dtype == Dtype::bf16 ? cluster_kernel<Bf16, Rank> : cluster_kernel<F16, Rank>;
    kernel_ = reinterpret_cast<const void*>(kernel);
    launch_.dynamicSmemBytes = kMostWarps * sizeof(typename Exchange<kTilesAtOnce<Rank>>::Mailboxes) +
                               config.warps * config.slots * kChunkBytes * Rank;
    return true;
  }

  const void* kernel_ = nullptr;
  cudaLaunchAttribute size_{};
  cudaLaunchConfig_t launch_{};
};

}  // namespace

int resident_clusters(const Config& config, int device) { return ClusterLaunch(config, device, nullptr).resident(); }

void run_clusters(const Config& config, const std::vector<Layer>& layers, int device, void* stream) {
  for_each_table(config, layers, ClusterLaunch(config, device, stream));
}

}  // namespace gpm::cuda
