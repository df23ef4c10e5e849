// The kernels for 64-bit Arm: 6 x 4 vectors of 4 floats take 24 of the 32 registers.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "products.h"

// GCC's first scheduling pass hoists the loads of several steps and then spills the tile.
#if !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")
#endif

namespace gpm {
namespace {

constexpr int kTileRows = 6, kTileVecs = 4;

struct Vec {
  static constexpr Index kLanes = 4;
  float32x4_t v;

  static GPM_INLINE Vec broadcast(float x) { return {vdupq_n_f32(x)}; }
  static GPM_INLINE Vec broadcast_quad(const float* p) { return load(p); }
  static GPM_INLINE Vec add(Vec a, Vec b) { return {vaddq_f32(a.v, b.v)}; }
  static GPM_INLINE Vec fma(Vec a, Vec b, Vec c) { return {vfmaq_f32(c.v, a.v, b.v)}; }
  static GPM_INLINE Vec sqrt(Vec a) { return {vsqrtq_f32(a.v)}; }

  static GPM_INLINE Vec load(const float* p) { return {vld1q_f32(p)}; }
  static GPM_INLINE Vec load(const F16* p) {
    return {vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&p->bits)))};
  }
  static GPM_INLINE Vec load(const Bf16* p) {
    return {vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&p->bits), 16))};
  }

  GPM_INLINE void store(float* p) const { vst1q_f32(p, v); }
  GPM_INLINE void store(F16* p) const { vst1_u16(&p->bits, vreinterpret_u16_f16(vcvt_f16_f32(v))); }
  GPM_INLINE void store(Bf16* p) const {
    const uint32x4_t bits = vreinterpretq_u32_f32(v);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    // A NaN is not rounded: the carry could turn it into zero.
    const uint32x4_t carry = vandq_u32(vaddq_u32(odd, vdupq_n_u32(0x7fff)), vceqq_f32(v, v));
    vst1_u16(&p->bits, vaddhn_u32(bits, carry));
  }

  // out[i] += the sum of the lanes of row[i].
  static GPM_INLINE void add_quad_sums(const Vec (&row)[kTileVecs], float* out) {
    const float32x4_t sums = vpaddq_f32(vpaddq_f32(row[0].v, row[1].v), vpaddq_f32(row[2].v, row[3].v));
    vst1q_f32(out, vaddq_f32(vld1q_f32(out), sums));
  }
};

#include "slots_fp32.h"
#include "kernels.h"

}  // namespace

const Kernels neon_kernels = kernels("neon");

}  // namespace gpm
#endif
