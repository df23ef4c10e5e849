// The kernel for sm_90 and 16-bit rows. It reads G once, and the basis once for many panels.
//
// The blocks of a cluster split d, and each keeps its slice of the basis in shared memory. A warp holds
// 16 vectors by up to 512 columns in registers, from their load to their store. Between the two products
// it waits only for the warps that have the rest of those vectors, so a block's warps drift apart, and
// some move data while others multiply. Each cluster takes an equal run of the table's panels.
#pragma once

#include "exchange.cuh"
#include "products.cuh"
#include "table.cuh"

namespace gpm::cuda {

constexpr int kClusterPanel = 16, kHeldChunks = 8;  // gpm_fast/_backends/cuda/cluster.py has the same

// A warp's part of a panel. A span is 32 columns, of which a lane has 8 in a row, for two vectors.
//
// mma expects a lane's columns to be spread over the span. The order of columns is arbitrary in both
// products, so the basis is reordered instead, and G goes straight between memory and the operands.
template <class T, int Rank>
class Strip {
  using Tile = Tiling<T, false, Rank, kClusterPanel>;
  static constexpr int kSpans = 2 * kHeldChunks, kTiles = Rank / 8;

 public:
  static constexpr int kSpanUnits = 32 * kTiles;  // of the basis

  // `basis` is the part of the block's slice for these chunks.
  GPM_DEVICE Strip(const Layer& layer, int first_vector, int first_chunk, int most_chunks, const Unit* basis, Lane lane)
      : stride_(layer.stride),
        top_(static_cast<T*>(layer.data) + (first_vector + lane.group()) * stride_ + 64 * first_chunk +
             8 * lane.word()),
        vectors_(layer.count - first_vector - lane.group()),
        columns_(lesser(layer.width - 64 * first_chunk, 64 * most_chunks)),
        basis_(basis + lane.index / 8 % 2 * 32 + lane.index / 16 * 8 + lane.index % 8),
        lane_(lane) {}

  GPM_DEVICE void advance(int vectors) { top_ += vectors * stride_, vectors_ -= vectors; }

  // Copies the first of `packed`'s two forms, as 8 x 8 matrices: by span, 8 directions, and a lane's word of G.
  static GPM_DEVICE void copy_basis(const Unit* packed, int spans, Unit* shared, int warp, Lane lane) {
    constexpr int kLoads = Rank / 16;
    _Pragma("unroll(4)") for (int i = warp; i < spans * kLoads; i += kMostWarps) {
      const Unit* from = packed + 32 * (i + i / kLoads * kLoads) + lane.index % 8 * 4 + lane.index / 8;
      const Unit a = load_constant(from), b = load_constant(from + 32 * kLoads);
      shared[64 * i + lane.index] = {a.w[0], a.w[1], b.w[0], b.w[1]};
      shared[64 * i + 32 + lane.index] = {a.w[2], a.w[3], b.w[2], b.w[3]};
    }
  }

  // What lies past the matrix's edges becomes zero.
  GPM_DEVICE void load() {
    GPM_UNROLL for (int chunk = 0; chunk < kHeldChunks; ++chunk) {
      for_each_unit(chunk, [](const T* global, Unit& held, bool inside) {
        held = inside ? load_streaming(global) : Unit{};
      });
    }
  }

  // The registers hold only one panel, so the one that lies `ahead` vectors on waits in L2.
  GPM_DEVICE void prefetch(int ahead) const {
    GPM_UNROLL for (int i = 0; i < 4; ++i) {
      const int row = ahead + i / 2 * 8, column = 64 * (i % 2 * 4 + lane_.word());
      if (row < vectors_ && column < columns_) prefetch_line(top_ + row * stride_ + column - 8 * lane_.word());
    }
  }

  // The tiles are transposed, 16 directions by 8 vectors, since only mma's second operand is one vector's words.
  GPM_DEVICE void sum(Quad (&sums)[kTiles]) const {
    GPM_UNROLL for (int chunk = 0; chunk < kHeldChunks; ++chunk) {
      if (64 * chunk >= columns_) break;
      GPM_UNROLL for (int span = 2 * chunk; span < 2 * chunk + 2; ++span) {
        GPM_UNROLL for (int i = 0; i < 4; i += 2) {
          GPM_UNROLL for (int step = 0; step < Rank / 16; ++step) {
            const Unit m = load_matrices<false>(basis_ + span * kSpanUnits + 64 * step + 8 * i);
            GPM_UNROLL for (int row = 0; row < 2; ++row) {
              mma(T{}, sums[2 * step + row].x, m, held_[span][row].w[i], held_[span][row].w[i + 1]);
            }
          }
        }
      }
    }
  }

  // Reads a tile of all lanes' totals into this lane's four: one vector, and the directions that it multiplies.
  GPM_DEVICE Quad transposed(const Quad* tile) const {
    const float* own = tile[8 * lane_.word() + lane_.group() / 2].x + lane_.group() % 2;
    return {own[0], own[16], own[2], own[18]};
  }

  // Adds `gain` times the product of the `transposed` totals with the basis, and stores the result.
  GPM_DEVICE void update(const Quad (&totals)[kTiles], float gain) {
    const Coefficients<Tile> c = narrowed(totals, gain);
    GPM_UNROLL for (int chunk = 0; chunk < kHeldChunks; ++chunk) {
      if (64 * chunk >= columns_) break;
      GPM_UNROLL for (int span = 2 * chunk; span < 2 * chunk + 2; ++span) {
        auto& [top, bottom] = held_[span];
        GPM_UNROLL for (int i = 0; i < 4; i += 2) {
          float products[2][4] = {};
          GPM_UNROLL for (int step = 0; step < Rank / 16; ++step) {
            const Unit m = load_matrices<true>(basis_ + span * kSpanUnits + 64 * step + 8 * i);
            mma(T{}, products[0], c.fragments[0][step], m.w[0], m.w[1]);
            mma(T{}, products[1], c.fragments[0][step], m.w[2], m.w[3]);
          }
          const Unit sum = updated<Tile>({top.w[i], bottom.w[i], top.w[i + 1], bottom.w[i + 1]}, products, c.gains[0]);
          top.w[i] = sum.w[0], bottom.w[i] = sum.w[1], top.w[i + 1] = sum.w[2], bottom.w[i + 1] = sum.w[3];
        }
      }
      for_each_unit(chunk, [](T* global, Unit& held, bool inside) {
        if (inside) store_streaming(global, held);
      });
    }
  }

 private:
  static GPM_DEVICE Coefficients<Tile> narrowed(const Quad (&totals)[kTiles], float gain) {
    Coefficients<Tile> c;
    GPM_UNROLL for (int row = 0; row < 2; ++row) {
      float peak = 0;
      GPM_UNROLL for (int i = 0; i < Rank / 4; ++i) peak = fmaxf(peak, fabsf(totals[i / 4 * 2 + row].x[i % 4]));
      const auto [down, up] = row_scale<T>(peak);
      c.gains[0][row] = gain * up;
      GPM_UNROLL for (int half = 0; half < Rank / 8; ++half) {
        const float* pair = totals[half / 2 * 2 + row].x + half % 2 * 2;
        c.fragments[0][half / 2].w[half % 2 * 2 + row] = round_pair(T{}, pair[0] * down, pair[1] * down);
      }
    }
    return c;
  }

  template <class Visit>
  GPM_DEVICE void for_each_unit(int chunk, Visit visit) {
    GPM_UNROLL for (int row = 0; row < 2; ++row) {
      T* global = opaque(top_ + 8 * row * stride_);
      const int columns = 8 * row < vectors_ ? columns_ - 8 * lane_.word() : 0;
      GPM_UNROLL for (int span = 2 * chunk; span < 2 * chunk + 2; ++span) {
        visit(global + 32 * span, held_[span][row], 32 * span < columns);
      }
    }
  }

  std::int64_t stride_;
  T* top_;  // this lane's first value in the panel
  int vectors_, columns_;
  const Unit* basis_;
  Lane lane_;
  Unit held_[kSpans][2];
};

// Subtracts the anchors from one lane's totals of a tile, or takes them from those.
GPM_DEVICE void meet_anchors(const Layer& layer, int first_vector, int tile, Lane lane, Quad& totals) {
  const int vector = first_vector + tile % 2 * 8 + 2 * lane.word(), direction = tile / 2 * 16 + lane.group();
  float* corner = layer.anchors + std::int64_t{vector} * layer.rank + direction;
  const auto for_each = [&](auto visit) {
    GPM_UNROLL for (int i = 0; i < 4; ++i) {
      const bool inside = i % 2 < layer.count - vector && direction + i / 2 * 8 < layer.rank;
      visit(corner + i % 2 * layer.rank + i / 2 * 8, totals.x[i], inside);
    }
  };
  if (layer.mode == Mode::restore) {
    for_each([](const float* anchor, float& total, bool inside) { total -= inside ? *anchor : 0; });
  } else {
    for_each([](float* anchor, float total, bool inside) {
      if (inside) *anchor = total;
    });
  }
}

// The mailboxes take up to 64 directions at a time, which leaves room for the basis.
template <int Rank>
constexpr int kTilesAtOnce = (Rank < 64 ? Rank : 64) / 8;

template <class T, int Rank>
__global__ void __launch_bounds__(kMostThreads, 1) cluster_kernel(GPM_BY_VALUE(Table) table) {
  using Held = Strip<T, Rank>;
  using Peers = Exchange<kTilesAtOnce<Rank>>;
  const Config& config = table.config;
  const int warp = warp_index(), block = block_index() % config.cluster, warp_bits = log2_of(config.warps);
  const Lane lane{thread_index() % 32};
  auto* mailboxes = reinterpret_cast<typename Peers::Mailboxes*>(shared_memory());
  Unit* slice = reinterpret_cast<Unit*>(mailboxes + kMostWarps);
  const Unit* basis = slice + warp % config.warps * 2 * config.slots * Held::kSpanUnits;
  Peers peers(mailboxes, warp, block, warp_bits, config.cluster, lane);
  sync_cluster();  // no message may come before its barrier is ready

  const std::int64_t panels = table.first_panel[table.size], cluster = block_index() / config.cluster;
  const int begin = panels * cluster / config.clusters, end = panels * (cluster + 1) / config.clusters;
  GPM_NO_UNROLL for (int index = find_layer(table, begin); table.first_panel[index] < end; ++index) {
    const Layer& layer = table.layers[index];
    const int first = table.first_panel[index], last = lesser(end, table.first_panel[index + 1]) - first;
    const int start = (begin > first ? begin - first : 0) + (warp >> warp_bits), step = kMostWarps >> warp_bits;
    const int block_chunks = config.warps * config.slots, skipped = block * block_chunks;
    Held strip(layer, start * kClusterPanel, peers.peer() * config.slots, config.slots, basis, lane);
    if (start < last) strip.prefetch(0);
    sync_block();  // the last layer's basis is no longer in use
    const int spans = 2 * lesser((layer.width + 63) / 64 - skipped, block_chunks);
    Held::copy_basis(static_cast<const Unit*>(layer.packed) + 2 * skipped * Held::kSpanUnits, spans, slice, warp,
                     Lane{opaque(lane.index)});
    sync_block();  // every warp has copied its share

    GPM_NO_UNROLL for (int panel = start; panel < last; panel += step, strip.advance(step * kClusterPanel)) {
      Quad sums[Rank / 8] = {};
      strip.load();
      strip.sum(sums);
      if (panel + step < last) strip.prefetch(step * kClusterPanel);
      GPM_UNROLL for (int done = 0; done < Rank / 8; done += kTilesAtOnce<Rank>) {
        const Quad* totals = peers.add_up(sums + done, [&](Quad& total, int tile, Lane holder) {
          if (layer.mode != Mode::remove) meet_anchors(layer, panel * kClusterPanel, done + tile, holder, total);
        });
        GPM_UNROLL for (int i = 0; i < kTilesAtOnce<Rank>; ++i) sums[done + i] = strip.transposed(totals + 32 * i);
      }
      // Both products use the basis that was divided.
      if (layer.mode != Mode::anchor) strip.update(sums, -layer.gain * layer.gain);
    }
  }
  sync_cluster();  // a block stays until its messages have arrived
}

}  // namespace gpm::cuda
