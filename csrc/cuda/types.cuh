// The kernel's units of data and of work.
#pragma once

#include <cstdint>
#include <type_traits>

#define GPM_DEVICE __device__ __forceinline__
#define GPM_PRAGMA(text) _Pragma(#text)
#define GPM_UNROLL GPM_PRAGMA(unroll)
#define GPM_UNROLL_BY(times) GPM_PRAGMA(unroll(times))
#define GPM_NO_UNROLL GPM_UNROLL_BY(1)

namespace gpm::cuda {

using Word = std::uint32_t;

// What one copy moves; also a thread's part of a 16-row operand of mma.
struct alignas(16) Unit {
  Word w[4];
};

struct Bf16 {
  std::uint16_t bits;
};
struct F16 {
  std::uint16_t bits;
};

// gpm_fast/_backends/cuda/config.py plans with the same numbers.
constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kChunkBytes = 128;          // of each vector: one cache line
constexpr int kSteps = kChunkBytes / 32;  // an mma takes 32 bytes along the summed axis
constexpr int kCoefficientPadding = 8;    // floats; rows then fall into different banks

// mma gives each group of four lanes a row, and each lane of the group a word in it.
struct Lane {
  int index;
  GPM_DEVICE int group() const { return index / 4; }
  GPM_DEVICE int word() const { return index % 4; }
};

template <class T, bool Transposed, int Rank, int Panel>
struct Tiling {
  using Element = T;
  static constexpr bool kTransposed = Transposed, kIsFloat = std::is_same_v<T, float>;
  static constexpr int kRank = Rank, kPanel = Panel;
  static constexpr int kRowTiles = Panel / 16;
  static constexpr int kPerWord = 4 / sizeof(T), kPerUnit = 4 * kPerWord, kPerStep = 8 * kPerWord;
  static constexpr int kChunkWidth = kSteps * kPerStep;
  static constexpr int kChunkUnits = Panel * kChunkBytes / 16;
  static constexpr int kBasisLoads = Rank / 16;  // a lane's units of the basis, for each step
  // With their steps unrolled, ptxas starts too many loads at once and spills the largest tiles.
  static constexpr bool kIsLargest = Rank * Panel * sizeof(T) >= 8192;
  static constexpr int kStepsAtOnce = kIsLargest ? 1 : kSteps;
  static constexpr int kCoefficientStride = Rank + kCoefficientPadding;
  static constexpr int kCoefficientUnits = Panel * kCoefficientStride / 4;
};

}  // namespace gpm::cuda
