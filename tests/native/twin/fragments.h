// Which lane holds which element, for each instruction of the twin. check_fragments.cpp compares
// these with the layouts in CUTLASS's CuTe headers.
#pragma once

namespace twin {

struct Place {
  int row, col;
};

// `value` counts through a lane's registers; each has `per_word` values: 2, or 1 for TF32.
constexpr Place a_place(int per_word, int lane, int value) {  // 16 x K
  const int reg = value / per_word;
  return {lane / 4 + 8 * (reg % 2), (4 * (reg / 2) + lane % 4) * per_word + value % per_word};
}

constexpr Place b_place(int per_word, int lane, int value) {  // K x 8
  return {(4 * (value / per_word) + lane % 4) * per_word + value % per_word, lane / 4};
}

constexpr Place c_place(int lane, int value) {  // 16 x 8
  return {lane / 4 + 8 * (value / 2), 2 * (lane % 4) + value % 2};
}

// For ldmatrix: the lane whose address names the row, and the 16-bit value's place in that row.
constexpr Place loaded_from(bool transpose, int lane, int value) {
  const int matrix = value / 2, row = lane / 4, col = 2 * (lane % 4) + value % 2;
  return transpose ? Place{8 * matrix + col, row} : Place{8 * matrix + row, col};
}

}  // namespace twin
