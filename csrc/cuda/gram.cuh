// The sums that bases are made from. One tiled product serves three kernels: the coefficients X P with
// the rows' energies, the sketch Xt (X P), and the lower half of the Gram matrix Xt X.
//
// A block makes 128 x 128 of the result, and a warp 32 x 64. Operands are masked, widened and scaled
// on their way through registers into shared memory, so no fp32 copy of X exists. While one pair of
// tiles is multiplied, the next is loaded, 16 bytes at a time, and then goes into a second buffer.
// The arithmetic is the projection's: three TF32 products, in short chains.
#pragma once

#include "products.cuh"

namespace gpm::cuda {

constexpr int kGramThreads = 256, kSide = 128, kDepth = 32;
constexpr int kOperandFloats = kSide * (kDepth + 4), kBufferFloats = 2 * kOperandFloats;
constexpr int kGramSharedBytes = 2 * kBufferFloats * sizeof(float);
constexpr int kRowsInFp32 = 1024;  // longer sums go on in fp64

GPM_DEVICE Word bits_of(float x) { return as_word(x); }

template <class T>
GPM_DEVICE Word bits_of(T x) {
  return x.bits;
}

template <class T>
GPM_DEVICE float value_in(const Unit& unit, int i) {
  if constexpr (std::is_same_v<T, float>) {
    return as_float(unit.w[i]);
  } else {
    return widen(T{static_cast<std::uint16_t>(unit.w[i / 2] >> 16 * (i % 2))});
  }
}

// A row-major matrix whose rows are multiplied by `factors` and divided by `divisors`, unless these
// are null. A row whose factor is 0 may hold anything.
struct Matrix {
  const void* data;
  std::int64_t stride;
  int rows, cols;
  const float *factors, *divisors;
};

// Tiles of kSide x kDepth of a matrix, whose rows run along the depth or along the side.
template <class T, bool RowsAlongDepth>
class Operand {
  static constexpr int kCols = RowsAlongDepth ? kDepth : kSide;
  static constexpr int kStride = kCols + (RowsAlongDepth ? 4 : 8);  // fragments then meet no bank conflict
  static constexpr int kPerWord = 4 / sizeof(T), kPerUnit = 4 * kPerWord, kRowUnits = kCols / kPerUnit;
  static constexpr int kRowsAtOnce = kGramThreads / kRowUnits, kLoads = kSide * kDepth / kCols / kRowsAtOnce;

 public:
  // A thread's part of a tile while it is in registers. What lies past the matrix's edges is zero.
  struct Part {
    Unit units[kLoads];
    float factors[kLoads], divisors[kLoads];
  };

  // The tiles start at `first` along the side. `place` is 0 or 1: the operand's half of each buffer.
  GPM_DEVICE Operand(const Matrix& matrix, int first, int place)
      : matrix_(matrix),
        first_(first),
        aligned_((reinterpret_cast<std::uintptr_t>(matrix.data) | matrix.stride * sizeof(T)) % 16 == 0),
        shared_(reinterpret_cast<float*>(shared_memory()) + place * kOperandFloats) {}

  // Starts the loads. The thread goes on without waiting, unless it has to pair up 16-bit values.
  GPM_DEVICE Part load(int depth) const {
    const int first_row = own_row() + (RowsAlongDepth ? first_ : depth);
    const int col = own_col() + (RowsAlongDepth ? depth : first_), cols = matrix_.cols - col;
    const int rows = cols > 0 ? matrix_.rows - first_row : 0;
    const T* values = static_cast<const T*>(matrix_.data) + first_row * matrix_.stride + col;
    Part part{};
    if (aligned_ && cols >= kPerUnit) {
      GPM_UNROLL for (int i = 0; i < kLoads; ++i, values += kRowsAtOnce * matrix_.stride) {
        if (i * kRowsAtOnce < rows) part.units[i] = load_constant(reinterpret_cast<const Unit*>(values));
      }
    } else {
      GPM_UNROLL for (int i = 0; i < kLoads; ++i, values += kRowsAtOnce * matrix_.stride) {
        part.units[i] = gather(values, i * kRowsAtOnce < rows ? cols : 0);
      }
    }
    GPM_UNROLL for (int i = 0; i < kLoads; ++i) {
      const int row = i * kRowsAtOnce;
      part.factors[i] = row < rows && matrix_.factors ? matrix_.factors[first_row + row] : 1;
      part.divisors[i] = row < rows && matrix_.divisors ? matrix_.divisors[first_row + row] : 0;
    }
    return part;
  }

  GPM_DEVICE void store(const Part& part, int buffer) const {
    GPM_UNROLL for (int i = 0; i < kLoads; ++i) {
      const float factor = part.factors[i], divisor = part.divisors[i];
      float* line = shared_ + buffer * kBufferFloats + (own_row() + i * kRowsAtOnce) * kStride + own_col();
      GPM_UNROLL for (int first = 0; first < kPerUnit; first += 4) {
        Unit four;
        GPM_UNROLL for (int n = 0; n < 4; ++n) {
          const float scaled = factor == 0 ? 0 : value_in<T>(part.units[i], first + n) * factor;
          four.w[n] = as_word(divisor > 0 ? divide(scaled, divisor) : scaled);
        }
        *reinterpret_cast<Unit*>(line + first) = four;
      }
    }
  }

  GPM_DEVICE const float& at(int buffer, int side, int depth) const {
    return shared_[buffer * kBufferFloats + (RowsAlongDepth ? side * kStride + depth : depth * kStride + side)];
  }

 private:
  static GPM_DEVICE int own_row() { return thread_index() / kRowUnits; }
  static GPM_DEVICE int own_col() { return thread_index() % kRowUnits * kPerUnit; }

  // A unit that is misaligned, or of which only `cols` values exist.
  static GPM_DEVICE Unit gather(const T* values, int cols) {
    Unit unit{};
    GPM_UNROLL for (int n = 0; n < kPerUnit; ++n) {
      if (n < cols) unit.w[n / kPerWord] |= bits_of(values[n]) << 16 * (n % kPerWord);
    }
    return unit;
  }

  Matrix matrix_;
  int first_;
  bool aligned_;
  float* shared_;
};

// Calls `use` with the buffer that holds each pair of tiles, from depth `first` up to `end`. Each turn
// loads a pair, uses the pair before it, and stores into the other buffer, so it needs one barrier.
template <class A, class B, class Use>
GPM_DEVICE void for_each_tile(const A& a, const B& b, int first, int end, Use use) {
  GPM_NO_UNROLL for (int depth = first, buffer = 0; depth < end + kDepth; depth += kDepth, buffer ^= 1) {
    typename A::Part a_part{};
    typename B::Part b_part{};
    if (depth < end) a_part = a.load(depth), b_part = b.load(depth);
    if (depth > first) use(buffer ^ 1);
    if (depth < end) a.store(a_part, buffer), b.store(b_part, buffer);
    sync_block();  // this buffer is whole, and the other is free
  }
}

class WarpProduct {
 public:
  // The result has rows x cols from the block's corner on.
  GPM_DEVICE WarpProduct(int rows, int cols) : rows_(rows), cols_(cols) {}

  template <class A, class B>
  GPM_DEVICE void add(const A& a, const B& b, int buffer) {
    if (row_ >= rows_ || col_ >= cols_) return;
    float part[2][8][4] = {};
    GPM_NO_UNROLL for (int depth = lane_.word(); depth < kDepth; depth += 8) {
      Split rows[2];
      GPM_UNROLL for (int m = 0; m < 2; ++m) {
        Unit values;
        GPM_UNROLL for (int i = 0; i < 4; ++i) {
          values.w[i] = as_word(a.at(buffer, row_ + 16 * m + 8 * (i % 2) + lane_.group(), depth + 4 * (i / 2)));
        }
        rows[m] = split<true>(values);  // scaled, so far from infinity
      }
      GPM_UNROLL for (int n = 0; n < 8; n += 2) {
        Unit values;
        GPM_UNROLL for (int i = 0; i < 4; ++i) {
          values.w[i] = as_word(b.at(buffer, col_ + 8 * (n + i / 2) + lane_.group(), depth + 4 * (i % 2)));
        }
        const Split cols = split<true>(values);
        GPM_UNROLL for (int i = 0; i < 4; ++i) {
          float (&tile)[4] = part[i % 2][n + i / 2];
          mma_fp32(tile, tile, rows[i % 2], cols, i / 2);
        }
      }
    }
    GPM_UNROLL for (int i = 0; i < 64; ++i) sums_[i / 32][i / 4 % 8][i % 4] += part[i / 32][i / 4 % 8][i % 4];
  }

  // Replaces each of this thread's values of the result by `update` of it and of its sum. A row's
  // values are all read before one is written, as each read would else wait for the one before it.
  template <class Out, class Update>
  GPM_DEVICE void drain(Out* corner, int stride, Update update) const {
    const int row = row_ + lane_.group(), col = col_ + 2 * lane_.word();
    GPM_UNROLL for (int r = 0; r < 4; ++r) {
      if (row + 8 * r >= rows_) continue;
      Out* line = corner + std::int64_t{row + 8 * r} * stride + col;
      const auto offset = [](int c) { return 8 * (c / 2) + c % 2; };
      Out old[16];
      GPM_UNROLL for (int c = 0; c < 16; ++c) old[c] = col + offset(c) < cols_ ? line[offset(c)] : 0;
      GPM_UNROLL for (int c = 0; c < 16; ++c) {
        if (col + offset(c) < cols_) line[offset(c)] = update(old[c], sums_[r / 2][c / 2][2 * (r % 2) + c % 2]);
      }
    }
  }

 private:
  Lane lane_{thread_index() % 32};
  // Each of a processor's four schedulers gets one warp of the left half, which a narrow result needs alone.
  int row_ = warp_index() % 4 * 32, col_ = warp_index() / 4 * 64;
  int rows_, cols_;
  float sums_[2][8][4] = {};
};

GPM_DEVICE int tiles_across(const GramJob& job) { return (job.columns + kSide - 1) / kSide; }

GPM_DEVICE Matrix samples(const GramJob& job, const float* divisors = nullptr) {
  return {job.rows, job.stride, job.count, job.width, job.factors, divisors};
}

GPM_DEVICE float sum_of_squares(const float* row) {
  float squares = 0;
  GPM_UNROLL for (int first = 0; first < kDepth; first += 4) {
    const Unit four = *reinterpret_cast<const Unit*>(row + first);
    GPM_UNROLL for (int n = 0; n < 4; ++n) squares = fmaf(as_float(four.w[n]), as_float(four.w[n]), squares);
  }
  return squares;
}

// Without a probe it only measures the energies.
template <class T>
__global__ void __launch_bounds__(kGramThreads, 1) gram_coefficients_kernel(GPM_BY_VALUE(GramJob) job) {
  const int across = job.probe ? tiles_across(job) : 1, columns = job.probe ? job.columns : 0;
  const int row = block_index() / across * kSide, col = block_index() % across * kSide, own = thread_index();
  const Operand<T, true> x(samples(job), row, 0);
  const Operand<float, false> probe({job.probe, columns, job.width, columns, nullptr, nullptr}, col, 1);
  const bool measures = col == 0 && own < kSide && row + own < job.count;
  WarpProduct product(job.count - row, columns - col);
  double energy = 0;
  for_each_tile(x, probe, 0, job.width, [&](int buffer) {
    product.add(x, probe, buffer);
    if (measures) energy += sum_of_squares(&x.at(buffer, own, 0));
  });
  if (measures) job.energies[row + own] = static_cast<float>(energy);
  if (!job.probe) return;
  product.drain(job.coefficients + std::int64_t{row} * columns + col, columns, [](float, float sum) { return sum; });
}

template <class T, bool Gram>
__global__ void __launch_bounds__(kGramThreads, 1) gram_sums_kernel(GPM_BY_VALUE(GramJob) job) {
  const int row = block_index() / tiles_across(job) * kSide, col = block_index() % tiles_across(job) * kSide;
  if (Gram && col > row) return;
  const float* divisors = job.normalize ? job.energies : nullptr;
  const Matrix coefficients{job.coefficients, job.columns, job.count, job.columns, nullptr, divisors};
  const Operand<T, false> x(samples(job), row, 0);
  const Operand<std::conditional_t<Gram, T, float>, false> y(Gram ? samples(job, divisors) : coefficients, col, 1);
  for (int first = 0; first < job.count; first += kRowsInFp32) {
    WarpProduct product(job.width - row, job.columns - col);
    const int end = job.count - first < kRowsInFp32 ? job.count : first + kRowsInFp32;
    for_each_tile(x, y, first, end, [&](int buffer) { product.add(x, y, buffer); });
    const double gain = *job.gain;
    product.drain(job.sums + std::int64_t{row} * job.columns + col, job.columns,
                  [=](double old, float sum) { return old + gain * sum; });
  }
}

}  // namespace gpm::cuda
