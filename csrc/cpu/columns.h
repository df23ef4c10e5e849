// Vectors are columns (GPT-2's Conv1D). Lanes run across the vectors in both products and the
// packed basis is broadcast, so nothing is transposed and k is not padded.
//
// A panel narrow enough for L2 would touch a page for every few cache lines, which is slower than
// reading G twice. So panels are wide: their coefficients stay in L2, G streams through in blocks of
// rows, and the second product walks back through it while it is still in L2 or L3.

class Columns {
 public:
  static Index packed_floats(const BasisShape& s) {
    return first_floats(s) + round_up(s.width, kTileRows) * slots_for(s.rank);
  }

  // One copy for each product, in the order in which it is read.
  static void pack(const BasisShape& s, const float* basis, float* packed) {
    const float shrink = 1.0f / headroom(s.width);
    const Index depth = block_depth(s);
    for (Index block = 0; block < s.width; block += depth) {
      for (Index strip = 0; strip < s.rank; strip += kTileRows) {
        for (Index i = block; i < std::min(block + depth, s.width); i += Slots::kDepth) {
          for (Index j = strip; j < strip + kTileRows; ++j) *packed++ = slot_along_d(s, basis, i, j, shrink);
        }
      }
    }
    for (Index row = 0; row < s.width; row += kTileRows) {
      for (Index j = 0; j < s.rank; j += Slots::kDepth) {
        for (Index i = row; i < row + kTileRows; ++i) *packed++ = slot_along_k(s, basis, i, j);
      }
    }
  }

  static Index panel_size(const Job& job, Index share) {
    const Index widest = std::clamp<Index>(kL2Floats / 2 / job.basis.rank, 192, 3072);
    const Index panels = ceil_div(job.count, std::min(widest, share));
    return round_up(ceil_div(job.count, panels), kTileCols);
  }

  static Index scratch_floats(const Panel& panel) {
    const BasisShape& s = panel.job->basis;
    const Index depth = block_depth(s);
    return depth * kTileCols +
           Coefficients::scratch_floats(round_up(panel.count, kTileCols) * s.rank, ceil_div(s.width, depth));
  }

  template <class T>
  static void run(const Panel& panel, const Panel* next, float* scratch) {
    const Job& job = *panel.job;
    float* coefficients = first_product<T>(panel, scratch);
    for (Index c = 0; c < panel.count; ++c) {
      meet_anchors<kTileCols>(job, panel.first + c,
                              coefficients + (c - c % kTileCols) * job.basis.rank + c % kTileCols);
    }
    for (Index col = 0; col < panel.count; col += kTileCols) {
      Slots::narrow_rows(coefficients + col * job.basis.rank, job.basis.rank);
    }
    if (job.mode != Mode::anchor) second_product<T>(panel, next, coefficients);
  }

 private:
  // Up to this rank memory limits the speed: blocks are shallow, and fp32 is read where it lies.
  static constexpr Index kLowRank = 24;

  static Index block_depth(const BasisShape& s) {
    return Slots::kDepth * (s.rank <= kLowRank ? 24 : s.rank <= 128 ? 48 : 96);
  }

  static Index first_floats(const BasisShape& s) { return slots_for(s.width) * round_up(s.rank, kTileRows); }

  // Prefetches the block of `ahead` that starts at `row`, during one block of `panel`.
  template <class T>
  static Lookahead look_at(const Panel& ahead, Index row, const Panel& panel) {
    const Job& job = *ahead.job;
    const BasisShape& now = panel.job->basis;
    if (row >= job.basis.width) return {};
    const Index steps = ceil_div(panel.count, kTileCols) * slots_for(block_depth(now)) * now.rank / kTileRows;
    return Lookahead(static_cast<const T*>(job.data) + row * job.stride + ahead.first,
                     std::min(block_depth(job.basis), job.basis.width - row), ahead.count, job.stride, steps);
  }

  // Coefficients are stored as one rank x kTileCols matrix for each tile of columns.
  template <class T>
  static float* first_product(const Panel& panel, float* scratch) {
    const Job& job = *panel.job;
    const Index width = job.basis.width, rank = job.basis.rank, cols = panel.count;
    const Index depth = block_depth(job.basis), tiles = ceil_div(cols, kTileCols);
    float* stage = scratch;
    Coefficients sums(scratch + depth * kTileCols, tiles * kTileCols * rank, ceil_div(width, depth));
    for (Index block = 0; block < width; block += depth) {
      const Index rows = std::min(depth, width - block), steps = slots_for(rows);
      const T* g = static_cast<const T*>(job.data) + block * job.stride + panel.first;
      const float* basis = job.packed + slots_for(block) * round_up(rank, kTileRows);
      Lookahead lookahead = look_at<T>(panel, block + depth, panel);
      Upcoming upcoming(basis, slots_for(depth) * round_up(rank, kTileRows), kTileRows, tiles);
      float* out = sums.for_next_block();
      for (Index col = 0; col < cols; col += kTileCols) {
        const bool in_place = std::is_same_v<T, float> && rank <= kLowRank && cols - col >= kTileCols;
        if (!in_place) Slots::stage_rows(g + col, job.stride, rows, cols - col, stage);
        const float* b = in_place ? reinterpret_cast<const float*>(g + col) : stage;
        for (Index j = 0; j < rank; j += kTileRows, upcoming.advance(steps)) {
          with_constant<kTileRows>(rank - j, [&](auto tile_rows) {
            add_product<decltype(tile_rows)::value>(Interleaved{basis + j * steps}, b,
                                                    in_place ? job.stride : kTileCols, steps,
                                                    out + col * rank + j * kTileCols, lookahead, upcoming);
          });
        }
      }
    }
    return sums.total();
  }

  template <class T>
  static void second_product(const Panel& panel, const Panel* next, const float* coefficients) {
    const Job& job = *panel.job;
    const Index width = job.basis.width, rank = job.basis.rank, cols = panel.count;
    const Index depth = block_depth(job.basis);
    const Index steps = slots_for(rank);
    const Update update(job);
    const float* basis = job.packed + first_floats(job.basis);
    T* g = static_cast<T*>(job.data) + panel.first;
    for (Index block = round_up(width, depth) - depth; block >= 0; block -= depth) {
      const Index end = std::min(block + depth, width);
      Lookahead lookahead = block > 0 ? look_at<T>(panel, block - depth, panel)
                            : next    ? look_at<T>(*next, 0, panel)
                                      : Lookahead();
      Upcoming upcoming(basis, (block - depth) * steps, kTileRows, ceil_div(cols, kTileCols));
      for (Index col = 0; col < cols; col += kTileCols) {
        for (Index row = block; row < end; row += kTileRows, upcoming.advance(steps)) {
          with_constant<kTileRows>(end - row, [&](auto tile_rows) {
            update_tile<decltype(tile_rows)::value>(Interleaved{basis + row * steps}, coefficients + col * rank,
                                                    steps, g + row * job.stride + col, job.stride, cols - col,
                                                    update, lookahead, upcoming);
          });
        }
      }
    }
  }
};
