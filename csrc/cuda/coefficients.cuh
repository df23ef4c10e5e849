// Between the two products: the warps add up their parts of G M in shared memory, the anchors are met,
// and each warp takes the whole result back into its registers.
#pragma once

#include "products.cuh"

namespace gpm::cuda {

// In each round a warp adds a different eighth of its tiles. Unlike atomics, the order is fixed.
template <class Tile>
GPM_DEVICE void add_across_warps(const Sums<Tile>& sums, float* total, int warp, Lane lane) {
  constexpr int kStride = Tile::kCoefficientStride, kColumnTiles = Tile::kRank / 8;
  float* own = total + lane.group() * kStride + 2 * lane.word();
  GPM_NO_UNROLL for (int round = 0; round < kWarps; ++round) {
    const int turn = (warp + round) % kWarps;
    GPM_UNROLL for (int tile = 0; tile < Tile::kRowTiles * kColumnTiles; ++tile) {
      if (tile % kWarps != turn) continue;
      const int m = tile / kColumnTiles, n = tile % kColumnTiles;
      GPM_UNROLL for (int i = 0; i < 4; ++i) {
        float& sum = own[(16 * m + 8 * (i / 2)) * kStride + 8 * n + i % 2];
        sum = round ? sum + sums.tiles[m][n][i] : sums.tiles[m][n][i];
      }
    }
    sync_block();  // the next round's tiles were another warp's
  }
}

template <class Tile>
GPM_DEVICE void meet_anchors(const Layer& layer, int first_vector, float* total) {
  const int rank = layer.rank, vectors = layer.count - first_vector;
  float* anchors = layer.anchors + std::int64_t{first_vector} * rank;
  for (int i = thread_index(); i < Tile::kPanel * Tile::kRank; i += kThreads) {
    const int vector = i / Tile::kRank, direction = i % Tile::kRank;
    if (vector >= vectors || direction >= rank) continue;
    float& sum = total[vector * Tile::kCoefficientStride + direction];
    if (layer.mode == Mode::anchor) {
      anchors[vector * rank + direction] = sum;
    } else {
      sum -= anchors[vector * rank + direction];
    }
  }
}

// The biased exponent of a row's largest coefficient, which the four lanes of a group share out.
template <class Tile>
GPM_DEVICE int peak_exponent(const float* row, Lane lane) {
  float peak = 0;
  GPM_UNROLL for (int k = 0; k < Tile::kRank; k += 4) peak = fmaxf(peak, fabsf(row[k + lane.word()]));
  peak = fmaxf(peak, shuffle_xor(peak, 1));
  peak = fmaxf(peak, shuffle_xor(peak, 2));
  const int exponent = as_word(peak) >> 23;
  return exponent < 32 ? 32 : exponent;
}

template <class Tile>
GPM_DEVICE Coefficients<Tile> take_coefficients(const float* total, float gain, Lane lane) {
  using T = typename Tile::Element;
  Coefficients<Tile> c;
  GPM_UNROLL for (int m = 0; m < Tile::kRowTiles; ++m) {
    GPM_UNROLL for (int r = 0; r < 2; ++r) {
      const float* row = total + (16 * m + 8 * r + lane.group()) * Tile::kCoefficientStride;
      float down = 1;
      c.gains[m][r] = gain;
      if constexpr (std::is_same_v<T, F16>) {
        // Loss-scaled rows overflow fp16, so a power of two brings each row's peak near 2^13.
        const int exponent = peak_exponent<Tile>(row, lane);
        down = as_float((267 - exponent) << 23);
        c.gains[m][r] *= as_float((exponent - 13) << 23);
      }
      GPM_UNROLL for (int half = 0; half < Tile::kRank / Tile::kPerUnit; ++half) {
        const float* values = row + half * Tile::kPerUnit + lane.word() * Tile::kPerWord;
        Word& word = c.fragments[m][half / 2].w[2 * (half % 2) + r];
        if constexpr (Tile::kIsFloat) {
          word = as_word(values[0]);
        } else {
          word = round_pair(T{}, values[0] * down, values[1] * down);
        }
      }
    }
  }
  return c;
}

}  // namespace gpm::cuda
