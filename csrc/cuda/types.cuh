// The kernel's units of data and of work.
#pragma once

#include <cstdint>
#include <type_traits>

#define GPM_DEVICE __device__ __forceinline__
#define GPM_UNROLL _Pragma("unroll")
#define GPM_NO_UNROLL _Pragma("unroll(1)")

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

// Counts the bytes that other warps send to this one.
struct Barrier {
  std::uint64_t state;
};

GPM_DEVICE int lesser(int a, int b) { return a < b ? a : b; }

// gpm_fast/_backends/cuda/config.py plans with the same numbers.
constexpr int kMostWarps = 8, kMostThreads = 32 * kMostWarps;
constexpr int kChunkBytes = 128;          // of each vector: one cache line
constexpr int kSteps = kChunkBytes / 32;  // an mma takes 32 bytes along the summed axis
constexpr int kCoefficientPadding = 8;    // floats; rows then fall into different banks

// mma gives each group of four lanes a row, and each lane of the group a word in it.
struct Lane {
  int index;
  GPM_DEVICE int group() const { return index / 4; }
  GPM_DEVICE int word() const { return index % 4; }
};

// A warp's place in its block. The count is a power of two.
struct Warp {
  int index, count;
};

template <class T, bool Transposed, int Rank, int Panel>
struct Tiling {
  using Element = T;
  static constexpr bool kTransposed = Transposed, kIsFloat = std::is_same_v<T, float>;
  static constexpr int kRank = Rank, kPanel = Panel;
  static constexpr int kRowTiles = Panel / 16;
  static constexpr int kPerWord = 4 / sizeof(T), kPerUnit = 4 * kPerWord, kPerStep = 8 * kPerWord;
  static constexpr int kChunkWidth = kSteps * kPerStep;
  static constexpr int kSlotBytes = Panel * kChunkBytes;
  static constexpr int kBasisLoads = Rank / 16;  // a lane's units of the basis, for each step
  // How far ahead the basis is loaded: as far as the registers allow without a spill. The smallest
  // tiles load a whole chunk ahead, as their steps are too short to hide a load.
  static constexpr int kStepsAhead =
      Rank * sizeof(T) >= 256 ? 1 : kIsFloat || Rank == 64 ? 2 : Rank == 32 ? 3 : kSteps;
  // With all four steps unrolled, ptxas would start too many loads at once and spill these tiles.
  static constexpr int kStepsAtOnce = Rank * sizeof(T) == 256 ? 2 : kSteps;
  // The small tiles are held to 128 registers, so that a processor can run twice as many warps.
  static constexpr int kLeastBlocks = Rank * sizeof(T) <= 64 ? 2 : 1;
  static constexpr int kCoefficientStride = Rank + kCoefficientPadding;
  static constexpr int kCoefficientBytes = Panel * kCoefficientStride * sizeof(float);
};

}  // namespace gpm::cuda
