// One chunk's part in each of the two products, on tensor cores.
//
// fp32 keeps its accuracy through three TF32 products of high and low parts. Tensor cores truncate as
// they add, so fp32's chains within them are kept short.
#pragma once

#include "chunk.cuh"

namespace gpm::cuda {

// The basis comes straight from L2 into registers, already in fragment order, some steps ahead.
//
// Steps are unrolled until each load lands in the registers from which it is used: a copy between
// registers would wait for the load. A step's loads start together, as a warp waits for them in groups.
template <class Tile>
class BasisQueue {
  static constexpr int kAhead = Tile::kStepsAhead, kAtOnce = Tile::kStepsAtOnce;
  static constexpr int kStepUnits = 32 * Tile::kBasisLoads;
  static_assert(kAhead <= kAtOnce, "a load must not replace a step that is yet to be used");

 public:
  static constexpr int kChunkUnits = kSteps * kStepUnits;

  GPM_DEVICE BasisQueue(const Unit* packed, int first_chunk, Lane lane)
      : next_(packed + first_chunk * kChunkUnits + lane.index) {
    GPM_UNROLL for (int i = 0; i < kAhead; ++i) load(next_, i);
  }

  // Tells the queue where the chunk after this one lies.
  GPM_DEVICE void begin_chunk(int chunks_to_next) { jump_ = (chunks_to_next - 1) * kChunkUnits; }

  // Calls `use` with each of the chunk's steps and this lane's units of the basis for it.
  template <class Use>
  GPM_DEVICE void for_each_step(Use use) {
    GPM_NO_UNROLL for (int first = 0; first < kSteps; first += kAtOnce) {
      const Unit* now = next_;
      next_ += kAtOnce * kStepUnits + (first + kAtOnce == kSteps ? jump_ : 0);
      GPM_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        if constexpr (kAhead < kAtOnce) load(i + kAhead < kAtOnce ? now : next_, (i + kAhead) % kAtOnce);
        use(first + i, steps_[i]);
        if constexpr (kAhead == kAtOnce) load(next_, i);  // into the registers that were just used
      }
    }
  }

 private:
  GPM_DEVICE void load(const Unit* first, int i) {
    const Unit* step = first + i * kStepUnits;
    GPM_UNROLL for (int n = 0; n < Tile::kBasisLoads; ++n) steps_[i][n] = load_constant(step + 32 * n);
  }

  const Unit* next_;
  int jump_ = 0;
  Unit steps_[kAtOnce][Tile::kBasisLoads];  // at most kAhead + 1 of them are alive at a time
};

struct Split {
  Unit high, low;
};

// Only a basis is rounded: G and its coefficients might round up to infinity.
template <bool Round>
GPM_DEVICE Split split(const Unit& values) {
  Split parts;
  GPM_UNROLL for (int i = 0; i < 4; ++i) {
    parts.high.w[i] = (values.w[i] + (Round ? 0x1000 : 0)) & 0xffffe000;
    parts.low.w[i] = as_word(as_float(values.w[i]) - as_float(parts.high.w[i]));
  }
  return parts;
}

// `b` holds two of mma's second operands, and `half` picks one.
GPM_DEVICE void mma_fp32(float (&large)[4], float (&small)[4], const Split& a, const Split& b, int half) {
  mma(float{}, small, a.low, b.high.w[2 * half], b.high.w[2 * half + 1]);
  mma(float{}, small, a.high, b.low.w[2 * half], b.low.w[2 * half + 1]);
  mma(float{}, large, a.high, b.high.w[2 * half], b.high.w[2 * half + 1]);
}

// A warp's part of G M, in tiles of 16 vectors by 8 directions.
template <class Tile>
struct Sums {
  float tiles[Tile::kRowTiles][Tile::kRank / 8][4] = {};
};

template <class Tile>
GPM_DEVICE void add_products(Sums<Tile>& sums, const Chunks<Tile>& chunks, Slot slot, BasisQueue<Tile>& basis) {
  basis.for_each_step([&](int step, const Unit* loads) {
    Unit g[Tile::kRowTiles];
    GPM_UNROLL for (int m = 0; m < Tile::kRowTiles; ++m) g[m] = chunks.load_fragment(slot, m, step);
    GPM_UNROLL for (int load = 0; load < Tile::kBasisLoads; ++load) {
      const Unit& b = loads[load];
      GPM_UNROLL for (int half = 0; half < 2; ++half) {
        GPM_UNROLL for (int m = 0; m < Tile::kRowTiles; ++m) {
          float (&tile)[4] = sums.tiles[m][2 * load + half];
          if constexpr (Tile::kIsFloat) {
            mma_fp32(tile, tile, split<false>(g[m]), split<true>(b), half);
          } else {
            mma(typename Tile::Element{}, tile, g[m], b.w[2 * half], b.w[2 * half + 1]);
          }
        }
      }
    }
  });
}

template <class Tile>
GPM_DEVICE void sum_chunk(Sums<Tile>& sums, const Chunks<Tile>& chunks, Slot slot, BasisQueue<Tile>& basis) {
  if constexpr (Tile::kIsFloat) {
    Sums<Tile> part;
    add_products(part, chunks, slot, basis);
    GPM_UNROLL for (int m = 0; m < Tile::kRowTiles; ++m) {
      GPM_UNROLL for (int n = 0; n < Tile::kRank / 8; ++n) {
        GPM_UNROLL for (int i = 0; i < 4; ++i) sums.tiles[m][n][i] += part.tiles[m][n][i];
      }
    }
  } else {
    add_products(sums, chunks, slot, basis);
  }
}

// The panel's coefficients as mma's first operands, and what each of a lane's rows is scaled by.
template <class Tile>
struct Coefficients {
  Unit fragments[Tile::kRowTiles][Tile::kRank / Tile::kPerStep];
  float gains[Tile::kRowTiles][2];
};

struct RowScale {
  float down, up;
};

// Loss-scaled rows overflow fp16, so a power of two brings each row's peak near 2^13. Each of the four
// lanes of a group gives the peak of its own coefficients.
template <class T>
GPM_DEVICE RowScale row_scale(float peak) {
  if constexpr (!std::is_same_v<T, F16>) return {1, 1};
  peak = fmaxf(peak, shuffle_xor(peak, 1));
  peak = fmaxf(peak, shuffle_xor(peak, 2));
  const Word exponent = as_word(peak) >> 23 < 32 ? 32 : as_word(peak) >> 23;
  return {as_float((267 - exponent) << 23), as_float((exponent - 13) << 23)};
}

// The basis's columns are packed so that a step's products fall where G's fragment has its values.
// For fp32 the two tiles of `products` are the large and the small terms.
template <class Tile>
GPM_DEVICE Unit updated(const Unit& old, const float (&products)[2][4], const float (&gains)[2]) {
  using T = typename Tile::Element;
  Unit result;
  GPM_UNROLL for (int i = 0; i < 4; ++i) {
    const int row = i % 2, half = i / 2;
    if constexpr (Tile::kIsFloat) {
      const float product = products[0][2 * row + half] + products[1][2 * row + half];
      result.w[i] = as_word(fmaf(product, gains[row], as_float(old.w[i])));
    } else {
      const float low = widen(T{static_cast<std::uint16_t>(old.w[i])});
      const float high = widen(T{static_cast<std::uint16_t>(old.w[i] >> 16)});
      result.w[i] = round_pair(T{}, fmaf(products[half][2 * row], gains[row], low),
                               fmaf(products[half][2 * row + 1], gains[row], high));
    }
  }
  return result;
}

// Updates the chunk where it lies in shared memory.
template <class Tile>
GPM_DEVICE void update_chunk(const Coefficients<Tile>& c, const Chunks<Tile>& chunks, Slot slot,
                             BasisQueue<Tile>& basis) {
  basis.for_each_step([&](int step, const Unit* loads) {
    Unit old[Tile::kRowTiles];
    GPM_UNROLL for (int m = 0; m < Tile::kRowTiles; ++m) old[m] = chunks.load_fragment(slot, m, step);
    float products[Tile::kRowTiles][2][4] = {};
    GPM_UNROLL for (int load = 0; load < Tile::kBasisLoads; ++load) {
      const Unit& b = loads[load];
      GPM_UNROLL for (int half = 0; half < 2; ++half) {
        GPM_UNROLL for (int m = 0; m < Tile::kRowTiles; ++m) {
          if constexpr (Tile::kIsFloat) {
            const Split a = split<false>(c.fragments[m][2 * load + half]);
            mma_fp32(products[m][0], products[m][1], a, split<true>(b), half);
          } else {
            mma(typename Tile::Element{}, products[m][half], c.fragments[m][load], b.w[2 * half], b.w[2 * half + 1]);
          }
        }
      }
    }
    sync_warp();  // ldmatrix read these words on behalf of other lanes
    GPM_UNROLL for (int m = 0; m < Tile::kRowTiles; ++m) {
      chunks.store_fragment(slot, m, step, updated<Tile>(old[m], products[m], c.gains[m]));
    }
  });
}

}  // namespace gpm::cuda
