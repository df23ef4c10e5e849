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

  static float entry(const BasisShape& s, const float* packed, Index i, Index j) {
    const float* tile = packed + first_floats(s) + (i - i % kTileCols) * slots_for(s.rank);
    return Slots::value_in(tile[j / Slots::kDepth * kTileCols + i % kTileCols], j % Slots::kDepth);
  }

  // A basis that must come from L3 for each panel is shared by more rows.
  static Index panel_size(const Job& job, Index share) {
    const bool basis_in_l2 = packed_floats(job.basis) <= kL2Floats;
    return std::min<Index>(basis_in_l2 ? 24 : 48, round_up(share, kTileRows));
  }

  static Index block_depth(const BasisShape&) { return kBlock; }
  static Index stage_floats(const BasisShape&, Index count) { return count * kStageStride; }
  static Index coefficient_floats(const BasisShape& s, Index count) { return count * round_up(s.rank, kStrip); }

  template <class T>
  static void run(const Panel& panel, const Panel* next, float* scratch) {
    const Job& job = *panel.job;
    const BasisShape& s = job.basis;
    const Index width = s.width, rank = s.rank;
    Lookahead lookahead;
    if (next) {
      const Job& ahead = *next->job;
      const Index tile_steps = ceil_div(width, kQuad) * ceil_div(rank, kStrip) + ceil_div(width, kTileCols) * slots_for(rank);
      lookahead = Lookahead(static_cast<const T*>(ahead.data) + next->first * ahead.stride, next->count,
                            ahead.basis.width, ahead.stride, ceil_div(panel.count, kTileRows) * tile_steps);
    }
    T* g = static_cast<T*>(job.data) + panel.first * job.stride;
    Coefficients sums(scratch + stage_floats(s, panel.count), coefficient_floats(s, panel.count), ceil_div(width, kBlock));
    for (Index begin = 0; begin < width; begin += kBlock) {
      const Block block{g + begin, s.dtype, job.stride, panel.count, begin, std::min(begin + kBlock, width)};
      first_product<T>(s, job.packed, block, sums.for_next_block(), scratch, lookahead);
    }
    float* coefficients = sums.total();
    meet_panels_anchors(panel, coefficients);
    if (job.mode == Mode::anchor) return;
    narrow(s, panel.count, coefficients);
    second_product<T>(s, job.packed, {g, s.dtype, job.stride, panel.count, 0, width}, coefficients, Update::of(job),
                      lookahead);
  }

  template <class T>
  GPM_NOINLINE static void first_product(const BasisShape& s, const float* packed, const Block& block, float* out,
                                         float* stage, Lookahead& lookahead) {
    const Index rank = s.rank, padded_rank = round_up(rank, kStrip), rows = block.count;
    const Index length = block.end - block.begin, steps = ceil_div(length, kQuad);
    const T* g = static_cast<const T*>(block.data);
    const float* basis = packed + slots_for(block.begin) * round_up(rank, kPerVec);
    RowMajorQuads a{stage, kStageStride};
    const bool is_readable = sizeof(T) * Slots::kDepth == sizeof(float) && length % kQuad == 0 && on_slots(g, block.stride);
    if (is_readable && rank <= kHighRank) {
      a = {reinterpret_cast<const float*>(g), slots_for(block.stride)};
    } else {
      for (Index r = 0; r < rows; ++r) Slots::stage_run(g + r * block.stride, length, stage + r * kStageStride);
    }
    for (Index strip = 0; strip < rank; strip += kStrip) {
      const Index vecs = ceil_div(std::min(kStrip, rank - strip), kPerVec);
      const Index strip_floats = steps * vecs * Vec::kLanes;
      Upcoming upcoming(basis, strip_floats, kTileCols, ceil_div(rows, kTileRows));
      for (Index r = 0; r < rows; r += kTileRows, upcoming.advance(steps)) {
        with_constant<kTileRows>(rows - r, [&](auto tile_rows) {
          with_constant<kTileVecs>(vecs, [&](auto tile_vecs) {
            add_coefficients<decltype(tile_rows)::value, decltype(tile_vecs)::value>(
                {a.data + r * a.stride, a.stride}, basis, steps, out + r * padded_rank + strip, padded_rank,
                lookahead, upcoming);
          });
        });
      }
      basis += strip_floats;
    }
  }

  static void meet_panels_anchors(const Panel& panel, float* coefficients) {
    const Index padded_rank = round_up(panel.job->basis.rank, kStrip);
    for (Index r = 0; r < panel.count; ++r) meet_anchors<1>(*panel.job, panel.first + r, coefficients + r * padded_rank);
  }

  static void narrow(const BasisShape& s, Index count, float* coefficients) {
    const Index padded_rank = round_up(s.rank, kStrip);
    for (Index r = 0; r < count; ++r) Slots::narrow_run(coefficients + r * padded_rank, padded_rank);
  }

  // The block begins at a multiple of kTileCols.
  template <class T>
  GPM_NOINLINE static void second_product(const BasisShape& s, const float* packed, const Block& block,
                                          const float* coefficients, Update update, Lookahead& lookahead) {
    const Index steps = slots_for(s.rank), padded_rank = round_up(s.rank, kStrip);
    const Index rows = block.count, cols = block.end - block.begin, stride = block.stride;
    const float* basis = packed + first_floats(s) + block.begin * steps;
    T* g = static_cast<T*>(block.data);
    for (Index col = 0; col < cols; col += kTileCols, basis += steps * kTileCols) {
      Upcoming upcoming(basis, steps * kTileCols, kTileCols, ceil_div(rows, kTileRows));
      for (Index r = 0; r < rows; r += kTileRows, upcoming.advance(steps)) {
        with_constant<kTileRows>(rows - r, [&](auto tile_rows) {
          update_tile<decltype(tile_rows)::value>(RowMajor{coefficients + r * padded_rank, padded_rank}, basis,
                                                  steps, g + r * stride + col, stride, cols - col, update,
                                                  lookahead, upcoming);
        });
      }
    }
  }

 private:
  static constexpr Index kPerVec = Vec::kLanes / 4;            // directions in a vector
  static constexpr Index kStrip = kTileVecs * kPerVec;         // directions in a tile
  static constexpr Index kQuad = 4 * Slots::kDepth;  // elements of d in one step
  static constexpr Index kBlock = 64 * kQuad;  // and in one chain of sums
  static constexpr Index kStageStride = slots_for(kBlock) + kLineFloats;  // rows fall into different L1 sets
  // Above this rank a block is read so often that a copy, whose rows share no L1 sets, pays for itself.
  static constexpr Index kHighRank = 512;

  static Index first_floats(const BasisShape& s) {
    return round_up(4 * ceil_div(s.width, kQuad) * round_up(s.rank, kPerVec), kLineFloats);
  }

  static bool on_slots(const void* g, Index stride) {
    return reinterpret_cast<std::uintptr_t>(g) % sizeof(float) == 0 && stride % Slots::kDepth == 0;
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
};
