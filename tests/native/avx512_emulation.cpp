// Both AVX-512 builds of the kernels, from their own source, on emulated intrinsics. This file takes the
// place of every isa_*.cpp and of dispatch.cpp.
#include "avx512_emulation.h"

#include "products.h"

namespace gpm {
namespace {

#include "vec_avx512.h"

namespace fp32 {
#include "slots_fp32.h"
#include "kernels.h"
}  // namespace fp32

#undef GPM_SLOTS_ARE_FP32

namespace bf16 {
#include "slots_bf16.h"
#include "kernels.h"
}  // namespace bf16

}  // namespace

const Kernels avx512_kernels = fp32::kernels("avx512");
const Kernels avx512bf16_kernels = bf16::kernels("avx512bf16", &avx512_kernels);

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> both{&avx512bf16_kernels, &avx512_kernels};
  return both;
}

const Kernels& kernels_named(const std::string& name) { return name == "avx512" ? avx512_kernels : avx512bf16_kernels; }

}  // namespace gpm
