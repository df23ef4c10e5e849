// The second product, for one tile of G. G is rounded to its dtype once, when all of k is summed.

// G <- gain * product, plus G itself unless `overwrite`.
struct Update {
  float gain;
  bool overwrite;

  static Update of(const Job& job) {
    return {headroom(job.basis.width) * (job.mode == Mode::keep ? 1.0f : -1.0f), job.mode == Mode::keep};
  }

  template <bool Overwrite, int Rows, class T>
  GPM_INLINE void apply_as(const Tile<Rows>& product, T* g, Index stride) const {
    GPM_UNROLL for (int r = 0; r < Rows; ++r) {
      GPM_UNROLL for (int v = 0; v < kTileVecs; ++v) {
        T* at = g + r * stride + v * Vec::kLanes;
        const Vec old = Overwrite ? Vec::broadcast(0.0f) : Vec::load(at);
        Slots::store(Vec::fma(product.sums[r][v], Vec::broadcast(gain), old), at);
      }
    }
  }

  template <int Rows, class T>
  GPM_INLINE void apply(const Tile<Rows>& product, T* g, Index stride) const {
    overwrite ? apply_as<true>(product, g, stride) : apply_as<false>(product, g, stride);
  }
};

template <int Rows, class T, class A>
GPM_NOINLINE void update_whole_tile(A a, const float* b, Index steps, T* g, Index stride, Update update,
                                    Lookahead& lookahead, Upcoming upcoming) {
  alignas(kLineBytes) float earlier[Rows * kTileCols];
  const bool several_chains = steps > kChainSteps;
  if (several_chains) std::fill_n(earlier, Rows * kTileCols, 0.0f);
  for (; steps > kChainSteps; steps -= kChainSteps) {
    add_product<Rows>(a, b, kTileCols, kChainSteps, earlier, lookahead, upcoming);
    a.advance(kChainSteps);
    b += kChainSteps * kTileCols;
    upcoming.advance(kChainSteps);
  }
  Tile<Rows> tile;
  tile.multiply(a, b, kTileCols, steps, lookahead, upcoming);
  if (several_chains) tile.add(earlier);
  update.apply(tile, g, stride);
}

// A tile that the matrix's edge cuts goes through a buffer, so nothing past the edge is touched.
template <int Rows, class T, class A>
GPM_INLINE void update_tile(A a, const float* b, Index steps, T* g, Index stride, Index cols,
                            Update update, Lookahead& lookahead, Upcoming upcoming) {
  if (cols >= kTileCols) return update_whole_tile<Rows>(a, b, steps, g, stride, update, lookahead, upcoming);
  T edge[Rows * kTileCols] = {};
  for (Index r = 0; r < Rows; ++r) std::memcpy(edge + r * kTileCols, g + r * stride, cols * sizeof(T));
  update_whole_tile<Rows>(a, b, steps, edge, kTileCols, update, lookahead, upcoming);
  for (Index r = 0; r < Rows; ++r) std::memcpy(g + r * stride, edge + r * kTileCols, cols * sizeof(T));
}
