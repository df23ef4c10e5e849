// A chunk of G: 128 bytes of each vector in a panel. One warp moves it between device memory, shared
// memory and mma fragments. Only this file knows the two orientations: shared memory keeps the
// matrix's own rows, and the fragments always have the vectors as rows.
#pragma once

#include "project.h"
#include "ptx.cuh"

namespace gpm::cuda {

// A chunk's room in shared memory, as an offset in bytes. It is a multiple of 128.
struct Slot {
  int offset;
};

template <class Tile>
class Chunks {
  using T = typename Tile::Element;
  static constexpr int kRows = Tile::kTransposed ? Tile::kChunkWidth : Tile::kPanel;
  static constexpr int kRowUnits = Tile::kSlotBytes / 16 / kRows, kCols = kRowUnits * Tile::kPerUnit;
  static constexpr int kRowsAtOnce = 32 / kRowUnits;
  // ldmatrix cannot transpose 32-bit values.
  static constexpr bool kByWords = Tile::kTransposed && Tile::kIsFloat;

 public:
  GPM_DEVICE Chunks(const Layer& layer, int first_vector, Lane lane)
      : stride_(layer.stride),
        panel_(static_cast<T*>(layer.data) + first_vector * (Tile::kTransposed ? 1 : stride_)),
        vectors_(layer.count - first_vector),
        width_(layer.width),
        whole_chunks_(vectors_ >= Tile::kPanel ? width_ / Tile::kChunkWidth : 0),
        aligned_(layer.aligned),
        lane_(lane) {}

  // What lies past the matrix's edges becomes zero.
  GPM_DEVICE void fetch(int chunk, Slot slot) const {
    if (aligned_) {
      for_each_unit(chunk, slot, [&](T* global, Unit& shared, bool inside) {
        copy_async(&shared, inside ? global : panel_, inside);
      });
    } else {
      for_each_element(chunk, slot, [](T* global, T& shared, bool inside) { shared = inside ? *global : T{}; });
    }
  }

  GPM_DEVICE void write_back(int chunk, Slot slot) const {
    if (aligned_) {
      for_each_unit(chunk, slot, [](T* global, Unit& shared, bool inside) {
        if (inside) store_streaming(global, shared);
      });
    } else {
      for_each_element(chunk, slot, [](T* global, T& shared, bool inside) {
        if (inside) *global = shared;
      });
    }
  }

  GPM_DEVICE void clear(Slot slot) const {
    GPM_NO_UNROLL for (int i = 16 * lane_.index; i < Tile::kSlotBytes; i += 16 * 32) at<Unit>(slot.offset + i) = {};
    sync_warp();  // other lanes read these zeros
  }

  // A fragment is 16 vectors by one step, as mma's first operand.
  GPM_DEVICE Unit load_fragment(Slot slot, int row_tile, int step) const {
    if constexpr (kByWords) {
      Unit fragment;
      GPM_UNROLL for (int i = 0; i < 4; ++i) fragment.w[i] = own_word(slot, row_tile, step, i);
      return fragment;
    } else {
      const int own = slot.offset + matrix_row(0, lane_.index / 8, lane_.index % 8);
      return load_matrices<Tile::kTransposed>(&at<Unit>(in_step(own, step), matrix_row(row_tile, 0, 0)));
    }
  }

  GPM_DEVICE void store_fragment(Slot slot, int row_tile, int step, const Unit& fragment) const {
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

  // A unit's offset in its slot. Units are permuted within each line of 128 bytes, so that no access
  // has a bank conflict.
  static GPM_DEVICE int unit_at(int row, int col) {
    const unsigned unit = row * kRowUnits + col;
    return 16 * (unit ^ (unit / 8 * (kByWords ? 2 : 1) % kRowUnits));
  }

  // The permutation is linear in the bits, so an offset is the XOR of a lane's own part and a constant.
  // The constant's whole lines are added instead, and so become the instruction's immediate offset.
  template <class Value>
  static GPM_DEVICE Value& at(int own, unsigned constant = 0) {
    char* line = reinterpret_cast<char*>(shared_memory()) + (own ^ (constant % 128));
    return *reinterpret_cast<Value*>(line + constant / 128 * 128);
  }

  // A step is a quarter of the slot's lines, or of each line.
  static GPM_DEVICE int in_step(int own, int step) {
    return Tile::kTransposed ? own + step * (Tile::kSlotBytes / kSteps) : own ^ step * (kChunkBytes / kSteps);
  }

  // A fragment's four matrices: vectors 0-7 and 8-15 in the step's first half, then in its second.
  static GPM_DEVICE int matrix_row(int row_tile, int matrix, int row) {
    const int vectors = 2 * row_tile + matrix % 2, half = matrix / 2;
    return Tile::kTransposed ? unit_at(8 * half + row, vectors) : unit_at(8 * vectors + row, half);
  }

  GPM_DEVICE Word& own_word(Slot slot, int row_tile, int step, int matrix) const {
    const int group = lane_.group(), word = lane_.word();
    const int own = kByWords ? unit_at(word, group / 4) + 4 * (group % 4) : matrix_row(0, 0, group) + 4 * word;
    const int corner =
        kByWords ? unit_at(4 * (matrix / 2), 4 * row_tile + 2 * (matrix % 2)) : matrix_row(row_tile, matrix, 0);
    return at<Word>(in_step(slot.offset + own, step), corner);
  }

  template <class Visit>
  GPM_DEVICE void for_each_unit(int chunk, Slot slot, Visit visit) const {
    const Window window = window_of(chunk);
    const int first_row = lane_.index / kRowUnits, col = lane_.index % kRowUnits;
    const int own = slot.offset + unit_at(first_row, col);
    T* global = window.corner + first_row * stride_ + col * Tile::kPerUnit;
    if (chunk < whole_chunks_) {
      GPM_UNROLL for (int row = 0; row < kRows; row += kRowsAtOnce, global += kRowsAtOnce * stride_) {
        visit(global, at<Unit>(own, unit_at(row, 0)), true);
      }
      return;
    }
    const int rows = col * Tile::kPerUnit < window.cols ? window.rows - first_row : 0;
    GPM_NO_UNROLL for (int row = 0; row < kRows; row += kRowsAtOnce, global += kRowsAtOnce * stride_) {
      visit(global, at<Unit>(own, unit_at(row, 0)), row < rows);
    }
  }

  template <class Visit>
  GPM_DEVICE void for_each_element(int chunk, Slot slot, Visit visit) const {
    const Window window = window_of(chunk);
    GPM_NO_UNROLL for (int i = lane_.index; i < kRows * kCols; i += 32) {
      const int row = i / kCols, col = i % kCols;
      T& shared = (&at<T>(slot.offset + unit_at(row, col / Tile::kPerUnit)))[col % Tile::kPerUnit];
      visit(window.corner + row * stride_ + col, shared, row < window.rows && col < window.cols);
    }
  }

  std::int64_t stride_;
  T* panel_;
  int vectors_, width_;
  int whole_chunks_;  // these come first and meet no edge
  bool aligned_;
  Lane lane_;
};

}  // namespace gpm::cuda
