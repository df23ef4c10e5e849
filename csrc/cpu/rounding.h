// Stochastic rounding to half precision. `round_step` in gpm_fast/reference.py defines its bits.

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));
using Floats = decltype(Vec::v);

// MurmurHash3's finaliser, for one number or for a vector of them.
template <class U>
GPM_INLINE U hash(U x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The random bits of a rectangle of a matrix, a vector at a time. Indices wrap around at 2^32.
class Noise {
 public:
  // For the rectangle that begins at entry `entry` of vector `vector`.
  Noise(const UpdateJob& job, Index vector, Index entry) {
    const auto step = static_cast<std::uint32_t>(static_cast<Index>(job.step));
    const auto width = static_cast<std::uint32_t>(job.basis.width);
    const auto first = static_cast<std::uint32_t>(vector * job.basis.width + entry);
    across_ = job.basis.transposed ? width : 1;
    down_ = job.basis.transposed ? 1 : width;
    for (std::uint32_t lane = 0; lane < Vec::kLanes; ++lane) corner_[lane] = lane;
    corner_ = corner_ * across_ + (hash(hash(job.seed.value_or(0)) + step) + first);
  }

  GPM_INLINE Bits at(Index row, Index col) const {
    return hash(corner_ + static_cast<std::uint32_t>(row * down_ + col * across_));
  }

 private:
  Bits corner_ = {};
  std::uint32_t across_, down_;
};

// Stores a neighbour of x, chosen by the low 16 bits of `noise`. A NaN must be a quiet one.
template <class T>
GPM_INLINE void store_stochastically(Vec x, Bits noise, T* out) {
  const Bits bits = (Bits)x.v;
  noise &= 0xffffu & (Bits)(x.v == x.v);  // a carry could turn a NaN into zero
  if constexpr (std::is_same_v<T, F16>) {
    // Subnormals are lifted among the smallest normal numbers, which are spaced alike.
    constexpr std::uint32_t kSign = 0x80000000u, kSmallestNormal = 113u << 23;
    const Bits is_subnormal = (Bits)((bits & ~kSign) < kSmallestNormal);
    const Floats lift = (Floats)((bits & kSign) | (is_subnormal & kSmallestNormal));
    Vec{(Floats)(((Bits)(x.v + lift) + (noise >> 3)) & 0xffffe000u) - lift}.store(out);
  } else {
    using Halves = std::uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));
    const Halves halves = __builtin_convertvector((bits + noise) >> 16, Halves);
    std::memcpy(out, &halves, sizeof halves);
  }
}

// Keeps the part of each excess that a restore removes. `damp` in gpm_fast/reference.py says why.
inline void damp(float* excess, Index count, float slack) {
  for (Index i = 0; i < count; ++i) {
    const float share = excess[i] / slack;
    excess[i] *= std::min(1.0f, share * share);
  }
}
