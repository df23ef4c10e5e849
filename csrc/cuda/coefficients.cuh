// Between the two products: the warps add up their parts of G M in shared memory, the anchors are met,
// and each warp takes the whole result back into its registers.
#pragma once

#include "products.cuh"

namespace gpm::cuda {

// In each round a warp adds a different share of its tiles. Unlike atomics, the order is fixed.
template <class Tile>
GPM_DEVICE void add_across_warps(const Sums<Tile>& sums, float* total, Warp warp, Lane lane) {
  struct alignas(8) Pair {
    float first, second;
  };
  constexpr int kStride = Tile::kCoefficientStride, kColumnTiles = Tile::kRank / 8;
  float* own = total + lane.group() * kStride + 2 * lane.word();
  GPM_NO_UNROLL for (int round = 0; round < warp.count; ++round) {
    GPM_UNROLL for (int share = 0; share < kMostWarps; ++share) {
      if ((warp.index + round - share) & (warp.count - 1)) continue;
      GPM_UNROLL for (int tile = share; tile < Tile::kRowTiles * kColumnTiles; tile += kMostWarps) {
        const int m = tile / kColumnTiles, n = tile % kColumnTiles;
        GPM_UNROLL for (int r = 0; r < 2; ++r) {
          Pair& sum = *reinterpret_cast<Pair*>(own + (16 * m + 8 * r) * kStride + 8 * n);
          const Pair before = round ? sum : Pair{};
          sum = {before.first + sums.tiles[m][n][2 * r], before.second + sums.tiles[m][n][2 * r + 1]};
        }
      }
    }
    sync_block();  // the next round's tiles were another warp's
  }
}

template <class Tile>
GPM_DEVICE void meet_anchors(const Layer& layer, int first_vector, float* total, int threads) {
  const int rank = layer.rank, vectors = layer.count - first_vector;
  float* anchors = layer.anchors + std::int64_t{first_vector} * rank;
  GPM_NO_UNROLL for (int i = thread_index(); i < Tile::kPanel * Tile::kRank; i += threads) {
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

template <class Tile>
GPM_DEVICE Coefficients<Tile> take_coefficients(const float* total, float gain, Lane lane) {
  using T = typename Tile::Element;
  Coefficients<Tile> c;
  GPM_UNROLL for (int m = 0; m < Tile::kRowTiles; ++m) {
    GPM_UNROLL for (int r = 0; r < 2; ++r) {
      const float* row = total + (16 * m + 8 * r + lane.group()) * Tile::kCoefficientStride;
      float peak = 0;
      GPM_UNROLL for (int k = 0; k < Tile::kRank; k += 4) peak = fmaxf(peak, fabsf(row[k + lane.word()]));
      const auto [down, up] = row_scale<T>(peak);
      c.gains[m][r] = gain * up;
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
