// Launches the kernels of gram.cuh on the caller's device and stream.
#include "check.cuh"
#include "gram.cuh"

namespace gpm::cuda {
namespace {

template <class Kernel>
void launch(Kernel kernel, int rows, int cols, GramJob job, void* stream) {
  const int blocks = ((rows - 1) / kSide + 1) * ((cols - 1) / kSide + 1);
  void* arguments[] = {&job};
  const void* entry = reinterpret_cast<const void*>(kernel);
  check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kGramSharedBytes),
        "cudaFuncSetAttribute");
  check(cudaLaunchKernel(entry, dim3(blocks), dim3(kGramThreads), arguments, kGramSharedBytes,
                         static_cast<cudaStream_t>(stream)),
        "cudaLaunchKernel");
}

template <class T>
void launch_all(const GramJob& job, void* stream) {
  launch(gram_coefficients_kernel<T>, job.count, job.probe ? job.columns : 1, job, stream);
  if (!job.sums) return;
  launch(job.probe ? gram_sums_kernel<T, false> : gram_sums_kernel<T, true>, job.width, job.columns, job, stream);
}

}  // namespace

void add_gram(const GramJob& job, int device, void* stream) {
  check(cudaSetDevice(device), "cudaSetDevice");
  (job.dtype == Dtype::f32 ? launch_all<float> : job.dtype == Dtype::bf16 ? launch_all<Bf16> : launch_all<F16>)(job, stream);
}

}  // namespace gpm::cuda
