// A chunk of G: 128 bytes of each vector in a panel. One warp moves it between device memory, shared
// memory and mma fragments. Only this file knows the two orientations: shared memory keeps the
// matrix's own rows, and the fragments always have the vectors as rows.
#pragma once

#include "project.h"
#include "ptx.cuh"

namespace gpm::cuda {

template <class Tile>
class Chunks {
  using T = typename Tile::Element;
  static constexpr int kRows = Tile::kTransposed ? Tile::kChunkWidth : Tile::kPanel;
  static constexpr int kRowUnits = Tile::kChunkUnits / kRows, kCols = kRowUnits * Tile::kPerUnit;
  static constexpr int kRowsAtOnce = 32 / kRowUnits;
  // ldmatrix cannot transpose 32-bit values.
  static constexpr bool kByWords = Tile::kTransposed && Tile::kIsFloat;

 public:
  GPM_DEVICE Chunks(const Layer& layer, int first_vector, Lane lane)
      : stride_(layer.stride),
        panel_(static_cast<T*>(layer.data) + first_vector * (Tile::kTransposed ? 1 : stride_)),
        vectors_(layer.count - first_vector),
        width_(layer.width),
        aligned_(layer.aligned),
        lane_(lane) {}

  // What lies past the matrix's edges becomes zero.
  GPM_DEVICE void fetch(int chunk, Unit* slot) const {
    const Window window = window_of(chunk);
    if (aligned_) {
      for_each_unit(window, [&](T* global, int at, bool inside) {
        copy_async(slot + at, inside ? global : panel_, inside);
      });
    } else {
      for_each_element(window, slot, [](T* global, T& shared, bool inside) { shared = inside ? *global : T{}; });
    }
  }

  GPM_DEVICE void write_back(int chunk, Unit* slot) const {
    const Window window = window_of(chunk);
    if (aligned_) {
      for_each_unit(window, [&](T* global, int at, bool inside) {
        if (inside) store_streaming(global, slot[at]);
      });
    } else {
      for_each_element(window, slot, [](T* global, T& shared, bool inside) {
        if (inside) *global = shared;
      });
    }
  }

  // A fragment is 16 vectors by one step, as mma's first operand.
  GPM_DEVICE Unit load_fragment(Unit* slot, int row_tile, int step) const {
    if constexpr (kByWords) {
      Unit fragment;
      GPM_UNROLL for (int i = 0; i < 4; ++i) fragment.w[i] = own_word(slot, row_tile, step, i);
      return fragment;
    } else {
      return load_matrices<Tile::kTransposed>(slot + matrix_row(row_tile, step, lane_.index / 8, lane_.index % 8));
    }
  }

  GPM_DEVICE void store_fragment(Unit* slot, int row_tile, int step, const Unit& fragment) const {
    GPM_UNROLL for (int i = 0; i < 4; ++i) {
      const Word word = Tile::kTransposed && !kByWords ? transpose_matrix(fragment.w[i]) : fragment.w[i];
      own_word(slot, row_tile, step, i) = word;
    }
  }

 private:
  struct Window {
    T* corner;
    int rows, cols;  // to the matrix's edges
  };

  GPM_DEVICE Window window_of(int chunk) const {
    const int along = chunk * Tile::kChunkWidth;
    if constexpr (Tile::kTransposed) return {panel_ + along * stride_, width_ - along, vectors_};
    return {panel_ + along, vectors_, width_ - along};
  }

  // Units are permuted within each line of 128 bytes, so that no access has a bank conflict.
  static GPM_DEVICE int unit_at(int row, int col) {
    const unsigned unit = row * kRowUnits + col;
    return unit ^ (unit / 8 * (kByWords ? 2 : 1) % kRowUnits);
  }

  // A fragment's four matrices: vectors 0-7 and 8-15 in the step's first half, then in its second.
  static GPM_DEVICE int matrix_row(int row_tile, int step, int matrix, int row) {
    const int vectors = 2 * row_tile + matrix % 2, half = 2 * step + matrix / 2;
    return Tile::kTransposed ? unit_at(8 * half + row, vectors) : unit_at(8 * vectors + row, half);
  }

  GPM_DEVICE Word& own_word(Unit* slot, int row_tile, int step, int matrix) const {
    if constexpr (kByWords) {
      const int vector = 16 * row_tile + 8 * (matrix % 2) + lane_.group();
      return slot[unit_at(8 * step + 4 * (matrix / 2) + lane_.word(), vector / 4)].w[vector % 4];
    }
    return slot[matrix_row(row_tile, step, matrix, lane_.group())].w[lane_.word()];
  }

  template <class Visit>
  GPM_DEVICE void for_each_unit(Window window, Visit visit) const {
    const int first_row = lane_.index / kRowUnits, col = lane_.index % kRowUnits;
    const int rows = col * Tile::kPerUnit < window.cols ? window.rows - first_row : 0;
    T* global = window.corner + first_row * stride_ + col * Tile::kPerUnit;
    // Unrolled whole, every address would be kept in a register through the sweep.
    GPM_UNROLL_BY(2) for (int row = 0; row < kRows; row += kRowsAtOnce, global += kRowsAtOnce * stride_) {
      visit(global, unit_at(first_row + row, col), row < rows);
    }
  }

  template <class Visit>
  GPM_DEVICE void for_each_element(Window window, Unit* slot, Visit visit) const {
    GPM_NO_UNROLL for (int i = lane_.index; i < kRows * kCols; i += 32) {
      const int row = i / kCols, col = i % kCols;
      T* unit = reinterpret_cast<T*>(slot + unit_at(row, col / Tile::kPerUnit));
      visit(window.corner + row * stride_ + col, unit[col % Tile::kPerUnit], row < window.rows && col < window.cols);
    }
  }

  std::int64_t stride_;
  T* panel_;
  int vectors_, width_;
  bool aligned_;
  Lane lane_;
};

}  // namespace gpm::cuda
