// The kernels for AVX-512.
#if defined(__x86_64__)
#include <immintrin.h>

#include "products.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,fma")
#endif

namespace gpm {
namespace {

#include "vec_avx512.h"
#include "slots_fp32.h"
#include "kernels.h"

}  // namespace

const Kernels avx512_kernels = kernels("avx512");

}  // namespace gpm

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
