// The kernels for AVX2: 6 x 2 vectors of 8 floats take 12 of the 16 registers.
#if defined(__x86_64__)
#include <immintrin.h>

#include "products.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace gpm {
namespace {

constexpr int kTileRows = 6, kTileVecs = 2;

struct Vec {
  static constexpr Index kLanes = 8;
  __m256 v;

  static GPM_INLINE Vec broadcast(float x) { return {_mm256_set1_ps(x)}; }
  static GPM_INLINE Vec broadcast_quad(const float* p) {
    return {_mm256_broadcast_ps(reinterpret_cast<const __m128*>(p))};
  }
  static GPM_INLINE Vec add(Vec a, Vec b) { return {_mm256_add_ps(a.v, b.v)}; }
  static GPM_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
  static GPM_INLINE Vec sqrt(Vec a) { return {_mm256_sqrt_ps(a.v)}; }

  static GPM_INLINE Vec load(const float* p) { return {_mm256_loadu_ps(p)}; }
  static GPM_INLINE Vec load(const F16* p) { return {_mm256_cvtph_ps(load_halves(p))}; }
  static GPM_INLINE Vec load(const Bf16* p) {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(p)), 16))};
  }

  GPM_INLINE void store(float* p) const { _mm256_storeu_ps(p, v); }
  GPM_INLINE void store(F16* p) const {
    store_halves(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
  }
  GPM_INLINE void store(Bf16* p) const {
    const __m256i bits = _mm256_castps_si256(v);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    // A NaN is not rounded: the carry could turn it into zero.
    const __m256i carry = _mm256_and_si256(_mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)),
                                           _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_ORD_Q)));
    const __m256i high = _mm256_srli_epi32(_mm256_add_epi32(bits, carry), 16);
    store_halves(p, _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1)));
  }

  // out[i] += the sum of the i-th group of four lanes, counted through all of `row`.
  // AMD's cores run these shuffles faster than horizontal additions.
  static GPM_INLINE void add_quad_sums(const Vec (&row)[kTileVecs], float* out) {
    const __m256 pairs = _mm256_add_ps(_mm256_unpacklo_ps(row[0].v, row[1].v), _mm256_unpackhi_ps(row[0].v, row[1].v));
    const __m128 low = _mm256_castps256_ps128(pairs), high = _mm256_extractf128_ps(pairs, 1);
    const __m128 sums = _mm_add_ps(_mm_unpacklo_ps(low, high), _mm_unpackhi_ps(low, high));
    _mm_storeu_ps(out, _mm_add_ps(_mm_loadu_ps(out), sums));
  }

 private:
  static GPM_INLINE __m128i load_halves(const void* p) {
    return _mm_loadu_si128(static_cast<const __m128i*>(p));
  }
  static GPM_INLINE void store_halves(void* p, __m128i x) {
    _mm_storeu_si128(static_cast<__m128i*>(p), x);
  }
};

#include "slots_fp32.h"
#include "kernels.h"

}  // namespace

const Kernels avx2_kernels = kernels("avx2");

}  // namespace gpm

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
