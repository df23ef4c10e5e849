// The micro-kernel that both products and both orientations share: a register tile of up to
// kTileRows x kTileVecs vectors, summed over broadcasts of A times vectors of B.

constexpr Index kTileCols = kTileVecs * Vec::kLanes;

// Calls `body` with min(n, Max) as a compile-time constant; n is at least 1.
template <int Max, class Body>
GPM_INLINE void with_constant(Index n, Body&& body) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, body);
  }
  body(std::integral_constant<int, Max>{});
}

// The three forms of A. Each gives the value for a tile's row at the present step.
struct RowMajor {
  const float* data;
  Index stride;
  GPM_INLINE Vec load(int row) const { return Vec::broadcast(data[row * stride]); }
  GPM_INLINE void advance(Index steps) { data += steps; }
};

struct RowMajorQuads {
  const float* data;
  Index stride;
  GPM_INLINE Vec load(int row) const { return Vec::broadcast_quad(data + row * stride); }
  GPM_INLINE void advance(Index steps) { data += 4 * steps; }
};

struct Interleaved {
  const float* data;
  GPM_INLINE Vec load(int row) const { return Vec::broadcast(data[row]); }
  GPM_INLINE void advance(Index steps) { data += kTileRows * steps; }
};

template <int Rows, int Vecs = kTileVecs>
struct Tile {
  Vec sums[Rows][Vecs];

  // Not unrolled over the steps: GCC then shuffles the sums between registers, and spills.
  template <class A>
  GPM_INLINE void multiply(A a, const float* b, Index b_stride, Index steps, Lookahead& lookahead,
                           Upcoming upcoming) {
    GPM_UNROLL for (int r = 0; r < Rows; ++r) {
      GPM_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = Vec::broadcast(0.0f);
    }
    if (steps < 1) __builtin_unreachable();
    Index wait = lookahead.wait;
    _Pragma("GCC unroll 1") for (Index s = 0; s < steps; ++s, a.advance(1), upcoming.advance(1)) {
      if (__builtin_expect((wait -= Lookahead::kStep) < 0, 0)) wait += lookahead.fetch();
      prefetch(upcoming.address);
      Vec across[Vecs];
      GPM_UNROLL for (int v = 0; v < Vecs; ++v) across[v] = Vec::load(b + s * b_stride + v * Vec::kLanes);
      GPM_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec down = a.load(r);
        GPM_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = Slots::dot(down, across[v], sums[r][v]);
      }
    }
    lookahead.wait = wait;
  }

  GPM_INLINE void add(const float* in) {
    GPM_UNROLL for (int r = 0; r < Rows; ++r) {
      GPM_UNROLL for (int v = 0; v < Vecs; ++v) {
        sums[r][v] = Vec::add(sums[r][v], Vec::load(in + (r * Vecs + v) * Vec::kLanes));
      }
    }
  }

  GPM_INLINE void store(float* out) const {
    GPM_UNROLL for (int r = 0; r < Rows; ++r) {
      GPM_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v].store(out + (r * Vecs + v) * Vec::kLanes);
    }
  }
};

// out (Rows x kTileCols) += A B
template <int Rows, class A>
GPM_NOINLINE void add_product(A a, const float* b, Index b_stride, Index steps, float* out,
                              Lookahead& lookahead, Upcoming upcoming) {
  Tile<Rows> tile;
  tile.multiply(a, b, b_stride, steps, lookahead, upcoming);
  tile.add(out);
  tile.store(out);
}

// The slot of the packed basis that starts at (row, col), for the first product and for the second.
inline float slot_along_d(const BasisShape& s, const float* basis, Index row, Index col, float scale) {
  return Slots::of([&](Index i) { return padded_entry(s, basis, row + i, col) * scale; });
}

inline float slot_along_k(const BasisShape& s, const float* basis, Index row, Index col) {
  return Slots::of([&](Index j) { return padded_entry(s, basis, row, col + j); });
}

constexpr Index slots_for(Index values) { return ceil_div(values, Slots::kDepth); }
