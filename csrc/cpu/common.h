// What the kernels need that is the same for every instruction set. Each isa_*.cpp includes this
// before it switches the compiler's target, so no shared inline function is built with wide code.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "project.h"

#define GPM_INLINE inline __attribute__((always_inline))
#define GPM_NOINLINE __attribute__((noinline))
#ifndef GPM_UNROLL  // the tests' instrumented builds leave loops rolled, which compiles much faster
#define GPM_UNROLL _Pragma("GCC unroll 8")
#endif

namespace gpm {

struct Bf16 {
  std::uint16_t bits;
};
struct F16 {
  std::uint16_t bits;
};

constexpr Index kLineBytes = 64;
constexpr Index kLineFloats = kLineBytes / sizeof(float);
constexpr Index kL2Floats = 128 * 1024;  // what a basis or a panel's coefficients may take of L2
constexpr Index kGramPanel = 512, kGramStrip = 64;  // rows and columns; see gram.h

constexpr Index ceil_div(Index n, Index unit) { return (n + unit - 1) / unit; }
constexpr Index round_up(Index n, Index unit) { return ceil_div(n, unit) * unit; }

// A power of two above sqrt(width). The first product's basis is divided by it, so that no
// coefficient of a finite vector overflows.
inline float headroom(Index width) {
  Index root = 1;
  while (root * root < width) root *= 2;
  return 2.0f * static_cast<float>(root);
}

inline float padded_entry(const BasisShape& shape, const float* basis, Index row, Index col) {
  return row < shape.width && col < shape.rank ? basis[row * shape.rank + col] : 0.0f;
}

extern const Kernels avx512bf16_kernels, avx512_kernels, avx2_kernels, neon_kernels, plain_kernels;

}  // namespace gpm
