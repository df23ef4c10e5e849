// Vectors are rows (nn.Linear). A panel of rows stays in L2 between the two products while the next
// panel is prefetched, so G crosses the memory bus once each way. One block of the basis is in L1.
//
// First product: a lane holds one of (kLanes / 4 directions) x (4 neighbours along d), and G is
// broadcast four slots at a time. So k is padded to kLanes / 4, not to a whole vector.
// Second product: lanes run along d, and the coefficients are broadcast.

class Rows {
 public:
  static Index packed_floats(const BasisShape& s) {
    return first_floats(s) + round_up(s.width, kTileCols) * slots_for(s.rank);
  }

  // One copy for each product, in the order in which it is read.
  static void pack(const BasisShape& s, const float* basis, float* packed) {
    const float shrink = 1.0f / headroom(s.width);
    float* out = packed;
    for (Index block = 0; block < s.width; block += kBlock) {
      for (Index strip = 0; strip < s.rank; strip += kStrip) {
        const Index strip_end = std::min(strip + kStrip, round_up(s.rank, kPerVec));
        for (Index quad = block; quad < std::min(block + kBlock, s.width); quad += kQuad) {
          for (Index j = strip; j < strip_end; ++j) {
            for (Index i = 0; i < 4; ++i) *out++ = slot_along_d(s, basis, quad + i * Slots::kDepth, j, shrink);
          }
        }
      }
    }
    out = packed + first_floats(s);
    for (Index col = 0; col < s.width; col += kTileCols) {
      for (Index j = 0; j < s.rank; j += Slots::kDepth) {
        for (Index i = col; i < col + kTileCols; ++i) *out++ = slot_along_k(s, basis, i, j);
      }
    }
  }

  // A basis that must come from L3 for each panel is shared by more rows.
  static Index panel_size(const Job& job, Index share) {
    const bool basis_in_l2 = packed_floats(job.basis) <= kL2Floats;
    return std::min<Index>(basis_in_l2 ? 24 : 48, round_up(share, kTileRows));
  }

  static Index scratch_floats(const Panel& panel) {
    const BasisShape& s = panel.job->basis;
    return panel.count * kStageStride +
           Coefficients::scratch_floats(panel.count * round_up(s.rank, kStrip), ceil_div(s.width, kBlock));
  }

  template <class T>
  static void run(const Panel& panel, const Panel* next, float* scratch) {
    const Job& job = *panel.job;
    const Index width = job.basis.width, rank = job.basis.rank, padded_rank = round_up(rank, kStrip);
    Lookahead lookahead;
    if (next) {
      const Job& ahead = *next->job;
      const Index tile_steps = ceil_div(width, kQuad) * ceil_div(rank, kStrip) + ceil_div(width, kTileCols) * slots_for(rank);
      lookahead = Lookahead(static_cast<const T*>(ahead.data) + next->first * ahead.stride, next->count,
                            ahead.basis.width, ahead.stride, ceil_div(panel.count, kTileRows) * tile_steps);
    }
    T* g = static_cast<T*>(job.data) + panel.first * job.stride;
    float* coefficients = first_product(job, g, panel.count, scratch, lookahead);
    for (Index r = 0; r < panel.count; ++r) {
      meet_anchors<1>(job, panel.first + r, coefficients + r * padded_rank);
      Slots::narrow_run(coefficients + r * padded_rank, padded_rank);
    }
    if (job.mode != Mode::anchor) second_product(job, g, panel.count, coefficients, lookahead);
  }

 private:
  static constexpr Index kPerVec = Vec::kLanes / 4;            // directions in a vector
  static constexpr Index kStrip = kTileVecs * kPerVec;         // directions in a tile
  static constexpr Index kQuad = 4 * Slots::kDepth;  // elements of d in one step
  static constexpr Index kBlock = 64 * kQuad;  // and in one chain of sums
  static constexpr Index kStageStride = slots_for(kBlock) + kLineFloats;  // rows fall into different L1 sets

  static Index first_floats(const BasisShape& s) {
    return round_up(4 * ceil_div(s.width, kQuad) * round_up(s.rank, kPerVec), kLineFloats);
  }

  static bool on_slots(const void* g, Index stride) {
    return reinterpret_cast<std::uintptr_t>(g) % sizeof(float) == 0 && stride % Slots::kDepth == 0;
  }

  template <class T>
  static float* first_product(const Job& job, const T* g, Index rows, float* scratch, Lookahead& lookahead) {
    const Index width = job.basis.width, rank = job.basis.rank, padded_rank = round_up(rank, kStrip);
    float* stage = scratch;
    Coefficients sums(scratch + rows * kStageStride, rows * padded_rank, ceil_div(width, kBlock));
    const float* basis = job.packed;
    for (Index block = 0; block < width; block += kBlock) {
      const Index length = std::min(kBlock, width - block), steps = ceil_div(length, kQuad);
      RowMajorQuads a{stage, kStageStride};
      if (sizeof(T) * Slots::kDepth == sizeof(float) && length % kQuad == 0 && on_slots(g, job.stride)) {
        a = {reinterpret_cast<const float*>(g + block), slots_for(job.stride)};
      } else {
        for (Index r = 0; r < rows; ++r) Slots::stage_run(g + r * job.stride + block, length, stage + r * kStageStride);
      }
      float* out = sums.for_next_block();
      for (Index strip = 0; strip < rank; strip += kStrip) {
        const Index vecs = ceil_div(std::min(kStrip, rank - strip), kPerVec);
        const Index strip_floats = steps * vecs * Vec::kLanes;
        Upcoming upcoming(basis, strip_floats, kTileCols, ceil_div(rows, kTileRows));
        for (Index r = 0; r < rows; r += kTileRows, upcoming.advance(steps)) {
          with_constant<kTileRows>(rows - r, [&](auto tile_rows) {
            with_constant<kTileVecs>(vecs, [&](auto tile_vecs) {
              add_coefficients<decltype(tile_rows)::value, decltype(tile_vecs)::value>(
                  {a.data + r * a.stride, a.stride}, basis, steps, out + r * padded_rank + strip,
                  padded_rank, lookahead, upcoming);
            });
          });
        }
        basis += strip_floats;
      }
    }
    return sums.total();
  }

  template <int R, int V>
  GPM_NOINLINE static void add_coefficients(RowMajorQuads a, const float* basis, Index steps, float* out,
                                            Index out_stride, Lookahead& lookahead, Upcoming upcoming) {
    Tile<R, V> tile;
    tile.multiply(a, basis, V * Vec::kLanes, steps, lookahead, upcoming);
    GPM_UNROLL for (int r = 0; r < R; ++r) {
      Vec row[kTileVecs];
      GPM_UNROLL for (int v = 0; v < kTileVecs; ++v) row[v] = v < V ? tile.sums[r][v] : Vec::broadcast(0.0f);
      Vec::add_quad_sums(row, out + r * out_stride);
    }
  }

  template <class T>
  static void second_product(const Job& job, T* g, Index rows, const float* coefficients, Lookahead& lookahead) {
    const Index width = job.basis.width, steps = slots_for(job.basis.rank);
    const Index padded_rank = round_up(job.basis.rank, kStrip);
    const Update update(job);
    const float* basis = job.packed + first_floats(job.basis);
    for (Index col = 0; col < width; col += kTileCols, basis += steps * kTileCols) {
      Upcoming upcoming(basis, steps * kTileCols, kTileCols, ceil_div(rows, kTileRows));
      for (Index r = 0; r < rows; r += kTileRows, upcoming.advance(steps)) {
        with_constant<kTileRows>(rows - r, [&](auto tile_rows) {
          update_tile<decltype(tile_rows)::value>(RowMajor{coefficients + r * padded_rank, padded_rank}, basis,
                                                  steps, g + r * job.stride + col, job.stride, width - col,
                                                  update, lookahead, upcoming);
        });
      }
    }
  }
};
