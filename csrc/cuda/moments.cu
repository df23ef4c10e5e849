// Launches the kernels of moments.cuh on the caller's device and stream.
#include "check.cuh"
#include "moments.cuh"

namespace gpm::cuda {
namespace {

template <class Kernel>
void launch(Kernel kernel, int rows, int cols, MomentJob job, void* stream) {
  const int blocks = ((rows - 1) / kSide + 1) * ((cols - 1) / kSide + 1);
  void* arguments[] = {&job};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(kThreads), arguments,
                         kMomentSharedBytes, static_cast<cudaStream_t>(stream)),
        "cudaLaunchKernel");
}

template <class T>
void launch_all(const MomentJob& job, void* stream) {
  launch(moment_coefficients_kernel<T>, job.count, job.probe ? job.columns : 1, job, stream);
  if (!job.sums) return;
  launch(job.probe ? moment_sums_kernel<T, false> : moment_sums_kernel<T, true>, job.width, job.columns, job, stream);
}

}  // namespace

void add_moments(const MomentJob& job, int device, void* stream) {
  check(cudaSetDevice(device), "cudaSetDevice");
  (job.dtype == Dtype::f32 ? launch_all<float> : job.dtype == Dtype::bf16 ? launch_all<Bf16> : launch_all<F16>)(job, stream);
}

}  // namespace gpm::cuda
