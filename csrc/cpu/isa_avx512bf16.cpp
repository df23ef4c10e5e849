// The kernels for bf16 on AVX-512 BF16, whose dot product does two multiply-adds in each lane.
#if defined(__x86_64__)
#include <immintrin.h>

#include "products.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512bf16,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512bf16,fma")
#endif

namespace gpm {
namespace {

#include "vec_avx512.h"
#include "slots_bf16.h"
#include "kernels.h"

}  // namespace

const Kernels avx512bf16_kernels = kernels("avx512bf16", &avx512_kernels);

}  // namespace gpm

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
