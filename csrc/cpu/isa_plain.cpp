// The kernels without intrinsics, for any processor. The compiler lowers `Lanes` to what it has.
#include "products.h"

namespace gpm {
namespace {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

float to_float(float x) { return x; }
float to_float(Bf16 x) { return bit_cast<float>(std::uint32_t{x.bits} << 16); }
float to_float(F16 x) {
  const std::uint32_t magnitude = x.bits & 0x7fffu;
  float value = static_cast<float>(magnitude) * 0x1p-24f;  // subnormal
  if (magnitude >= 0x0400u) {
    const std::uint32_t rebias = magnitude >= 0x7c00u ? 224 : 112;  // inf and NaN go to the top
    value = bit_cast<float>((magnitude << 13) + (rebias << 23));
  }
  return x.bits & 0x8000u ? -value : value;
}

// Drops `count` low bits, to nearest, ties to even.
std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

void assign(float& out, float x) { out = x; }
void assign(Bf16& out, float x) {
  out.bits = static_cast<std::uint16_t>(x != x ? 0x7fc0u : round_off(bit_cast<std::uint32_t>(x), 16));
}
void assign(F16& out, float x) {
  const std::uint32_t bits = bit_cast<std::uint32_t>(x), magnitude = bits & 0x7fffffffu;
  const float size = bit_cast<float>(magnitude);
  std::uint32_t half = 0x7e00u;  // NaN
  if (size < 0x1p-14f) {
    // Floats just above one half are spaced as fp16's subnormals are, so the addition rounds.
    half = bit_cast<std::uint32_t>(size + 0.5f) - bit_cast<std::uint32_t>(0.5f);
  } else if (size == size) {
    half = std::min(round_off(magnitude - (112u << 23), 13), 0x7c00u);
  }
  out.bits = static_cast<std::uint16_t>(half | ((bits >> 16) & 0x8000u));
}

constexpr int kTileRows = 4, kTileVecs = 2;

struct Vec {
  static constexpr Index kLanes = 4;
  using Lanes = float __attribute__((vector_size(16)));
  Lanes v;

  static GPM_INLINE Vec broadcast(float x) { return {Lanes{x, x, x, x}}; }
  static GPM_INLINE Vec broadcast_quad(const float* p) { return load(p); }
  static GPM_INLINE Vec add(Vec a, Vec b) { return {a.v + b.v}; }
  static GPM_INLINE Vec fma(Vec a, Vec b, Vec c) { return {a.v * b.v + c.v}; }
  static GPM_INLINE Vec sqrt(Vec a) {
    return {Lanes{std::sqrt(a.v[0]), std::sqrt(a.v[1]), std::sqrt(a.v[2]), std::sqrt(a.v[3])}};
  }

  template <class T>
  static GPM_INLINE Vec load(const T* p) {
    return {Lanes{to_float(p[0]), to_float(p[1]), to_float(p[2]), to_float(p[3])}};
  }

  template <class T>
  GPM_INLINE void store(T* p) const {
    for (int i = 0; i < kLanes; ++i) assign(p[i], v[i]);
  }

  // out[i] += the sum of the lanes of row[i].
  static GPM_INLINE void add_quad_sums(const Vec (&row)[kTileVecs], float* out) {
    for (int i = 0; i < kTileVecs; ++i) {
      out[i] += (row[i].v[0] + row[i].v[1]) + (row[i].v[2] + row[i].v[3]);
    }
  }
};

#include "slots_fp32.h"
#include "kernels.h"

}  // namespace

const Kernels plain_kernels = kernels("plain");

}  // namespace gpm
