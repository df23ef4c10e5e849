// Compares fragments.h with CuTe's layouts, and prints how many places agree.
#include <cstdio>
#include <cstdlib>
#include <cute/tensor.hpp>

#include "fragments.h"

using namespace cute;

int agreed = 0;

void expect(bool same, const char* what) {
  if (!same) std::printf("%s differs\n", what), std::exit(1);
  ++agreed;
}

// CuTe maps (lane, value) to a column-major index, and gives B as N x K.
template <class Op>
void check_mma(int per_word) {
  using Traits = MMA_Traits<Op>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 4 * per_word; ++value) {
      const auto [row, col] = twin::a_place(per_word, lane, value);
      expect(typename Traits::ALayout{}(lane, value) == row + 16 * col, "A");
    }
    for (int value = 0; value < 2 * per_word; ++value) {
      const auto [row, col] = twin::b_place(per_word, lane, value);
      expect(typename Traits::BLayout{}(lane, value) == col + 8 * row, "B");
    }
    for (int value = 0; value < 4; ++value) {
      const auto [row, col] = twin::c_place(lane, value);
      expect(typename Traits::CLayout{}(lane, value) == row + 16 * col, "C");
    }
  }
}

// Both layouts map (lane, bit) to a bit of the data.
template <class Op>
void check_load(bool transpose) {
  using Traits = Copy_Traits<Op>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const auto [source, col] = twin::loaded_from(transpose, lane, value);
      expect(typename Traits::DstLayout{}(lane, 16 * value) == typename Traits::SrcLayout{}(source, 16 * col),
             "ldmatrix");
    }
  }
}

int main() {
  check_mma<SM80_16x8x16_F32BF16BF16F32_TN>(2);
  check_mma<SM80_16x8x16_F32F16F16F32_TN>(2);
  check_mma<SM80_16x8x8_F32TF32TF32F32_TN>(1);
  check_load<SM75_U32x4_LDSM_N>(false);
  check_load<SM75_U16x8_LDSM_T>(true);
  std::printf("%d\n", agreed);
}
