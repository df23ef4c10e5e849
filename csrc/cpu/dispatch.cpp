// Which builds of the kernels this processor can run.
#include <stdexcept>

#include "common.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace gpm {
namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;  // older compilers' __builtin_cpu_supports does not know F16C
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c) {
    if (__builtin_cpu_supports("avx512f")) {
      found.push_back(&avx512_kernels);
      if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw")) {
        // Only AMD's cores issue the bf16 dot product as often as a multiply-add.
        found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), &avx512bf16_kernels);
      }
    }
    found.push_back(&avx2_kernels);
  }
#elif defined(__aarch64__)
  found.push_back(&neon_kernels);
#endif
  found.push_back(&plain_kernels);
  return found;
}

}  // namespace

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> kernels = detect();
  return kernels;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
}

}  // namespace gpm
