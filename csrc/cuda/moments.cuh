// The sums that bases are made from. One tiled product serves three kernels: the coefficients X P with
// the rows' energies, the sketch Xt (X P), and the lower half of the Gram matrix Xt X.
//
// A block makes 128 x 128 of the result, and a warp 32 x 64. Operands are masked, widened and scaled
// on their way through registers into shared memory, so no fp32 copy of X exists. The arithmetic is
// the projection's: three TF32 products, in short chains.
#pragma once

#include "products.cuh"

namespace gpm::cuda {

constexpr int kSide = 128, kDepth = 32;
constexpr int kOperandFloats = kSide * (kDepth + 4);
constexpr int kMomentSharedBytes = 2 * kOperandFloats * sizeof(float);
constexpr int kRowsInFp32 = 1024;  // longer sums go on in fp64

GPM_DEVICE float widen(float x) { return x; }

// kSide x kDepth of a row-major matrix, whose rows run along the depth or along the side.
template <class T, bool RowsAlongDepth>
class Operand {
  static constexpr int kCols = RowsAlongDepth ? kDepth : kSide, kRowsAtOnce = kThreads / kCols;
  static constexpr int kStride = kCols + (RowsAlongDepth ? 4 : 8);  // fragments then meet no bank conflict
  static constexpr int kLoads = kSide * kDepth / kThreads;

 public:
  GPM_DEVICE Operand(const void* matrix, std::int64_t stride, int rows, int cols, int first, float* shared)
      : matrix_(static_cast<const T*>(matrix)), stride_(stride), rows_(rows), cols_(cols), first_(first), shared_(shared) {}

  // Rows are multiplied by `factors` and divided by `divisors`, unless these are null. A row whose
  // factor is 0 may hold anything.
  GPM_DEVICE void stage(int depth, const float* factors, const float* divisors) const {
    const int own_row = thread_index() / kCols, own_col = thread_index() % kCols;
    const int first_row = own_row + (RowsAlongDepth ? first_ : depth), col = own_col + (RowsAlongDepth ? depth : first_);
    GPM_UNROLL_BY(8) for (int i = 0; i < kLoads; ++i) {
      const int row = first_row + i * kRowsAtOnce;
      const bool inside = row < rows_ && col < cols_;
      const float value = inside ? widen(matrix_[row * stride_ + col]) : 0;
      const float factor = inside && factors ? factors[row] : 1, divisor = inside && divisors ? divisors[row] : 0;
      const float scaled = factor == 0 ? 0 : value * factor;
      shared_[(own_row + i * kRowsAtOnce) * kStride + own_col] = divisor > 0 ? divide(scaled, divisor) : scaled;
    }
  }

  GPM_DEVICE float at(int side, int depth) const {
    return shared_[RowsAlongDepth ? side * kStride + depth : depth * kStride + side];
  }

 private:
  const T* matrix_;
  std::int64_t stride_;
  int rows_, cols_, first_;
  float* shared_;
};

class WarpProduct {
 public:
  template <class A, class B>
  GPM_DEVICE void add(const A& a, const B& b) {
    float part[2][8][4] = {};
    GPM_NO_UNROLL for (int depth = lane_.word(); depth < kDepth; depth += 8) {
      Split rows[2];
      GPM_UNROLL for (int m = 0; m < 2; ++m) {
        Unit values;
        GPM_UNROLL for (int i = 0; i < 4; ++i) {
          values.w[i] = as_word(a.at(row_ + 16 * m + 8 * (i % 2) + lane_.group(), depth + 4 * (i / 2)));
        }
        rows[m] = split<true>(values);  // scaled, so far from infinity
      }
      GPM_UNROLL for (int n = 0; n < 8; n += 2) {
        Unit values;
        GPM_UNROLL for (int i = 0; i < 4; ++i) {
          values.w[i] = as_word(b.at(col_ + 8 * (n + i / 2) + lane_.group(), depth + 4 * (i % 2)));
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

  // Gives `take` each of this thread's sums that lies within rows x cols of the block's corner.
  template <class Out, class Take>
  GPM_DEVICE void drain(Out* corner, int stride, int rows, int cols, Take take) const {
    const int row = row_ + lane_.group(), col = col_ + 2 * lane_.word();
    GPM_UNROLL for (int r = 0; r < 4; ++r) {
      if (row + 8 * r >= rows) continue;
      Out* line = corner + std::int64_t{row + 8 * r} * stride + col;
      GPM_UNROLL for (int c = 0; c < 16; ++c) {
        const int offset = 8 * (c / 2) + c % 2;
        if (col + offset < cols) take(line[offset], sums_[r / 2][c / 2][2 * (r % 2) + c % 2]);
      }
    }
  }

 private:
  Lane lane_{thread_index() % 32};
  int row_ = thread_index() / 64 * 32, col_ = thread_index() / 32 % 2 * 64;
  float sums_[2][8][4] = {};
};

GPM_DEVICE int tiles_across(const MomentJob& job) { return (job.columns + kSide - 1) / kSide; }

// Without a probe it only measures the energies.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) moment_coefficients_kernel(GPM_BY_VALUE(MomentJob) job) {
  const int across = job.probe ? tiles_across(job) : 1;
  const int row = block_index() / across * kSide, col = block_index() % across * kSide, own = thread_index();
  float* shared = reinterpret_cast<float*>(shared_memory());
  const Operand<T, true> x(job.rows, job.stride, job.count, job.width, row, shared);
  const Operand<float, false> probe(job.probe, job.columns, job.width, job.columns, col, shared + kOperandFloats);
  const bool measures = col == 0 && own < kSide && row + own < job.count;
  WarpProduct product;
  double energy = 0;
  for (int depth = 0; depth < job.width; depth += kDepth) {
    x.stage(depth, job.factors, nullptr);
    if (job.probe) probe.stage(depth, nullptr, nullptr);
    sync_block();  // the operands are whole
    if (job.probe) product.add(x, probe);
    if (measures) {
      float squares = 0;
      GPM_UNROLL_BY(8) for (int i = 0; i < kDepth; ++i) squares = fmaf(x.at(own, i), x.at(own, i), squares);
      energy += squares;
    }
    sync_block();  // and may now be replaced
  }
  if (measures) job.energies[row + own] = static_cast<float>(energy);
  if (!job.probe) return;
  product.drain(job.coefficients + std::int64_t{row} * job.columns + col, job.columns, job.count - row,
                job.columns - col, [](float& out, float sum) { out = sum; });
}

template <class T, bool Gram>
__global__ void __launch_bounds__(kThreads, 1) moment_sums_kernel(GPM_BY_VALUE(MomentJob) job) {
  const int row = block_index() / tiles_across(job) * kSide, col = block_index() % tiles_across(job) * kSide;
  if (Gram && col > row) return;
  float* shared = reinterpret_cast<float*>(shared_memory());
  const Operand<T, false> x(job.rows, job.stride, job.count, job.width, row, shared);
  const Operand<std::conditional_t<Gram, T, float>, false> y(
      Gram ? job.rows : job.coefficients, Gram ? job.stride : job.columns, job.count, job.columns, col,
      shared + kOperandFloats);
  for (int first = 0; first < job.count; first += kRowsInFp32) {
    WarpProduct product;
    for (int depth = first; depth < job.count && depth < first + kRowsInFp32; depth += kDepth) {
      x.stage(depth, job.factors, nullptr);
      y.stage(depth, Gram ? job.factors : nullptr, job.normalize ? job.energies : nullptr);
      sync_block();  // both operands are whole
      product.add(x, y);
      sync_block();  // and may be replaced
    }
    const double gain = *job.gain;
    product.drain(job.sums + std::int64_t{row} * job.columns + col, job.columns, job.width - row, job.columns - col,
                  [=](double& out, float sum) { out += gain * sum; });
  }
}

}  // namespace gpm::cuda
