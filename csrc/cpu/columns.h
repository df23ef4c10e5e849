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

  static float entry(const BasisShape& s, const float* packed, Index i, Index j) {
    const float* tile = packed + first_floats(s) + (i - i % kTileRows) * slots_for(s.rank);
    return Slots::value_in(tile[j / Slots::kDepth * kTileRows + i % kTileRows], j % Slots::kDepth);
  }

  static Index panel_size(const Job& job, Index share) {
    const Index widest = std::clamp<Index>(kL2Floats / 2 / job.basis.rank, 192, 3072);
    const Index panels = ceil_div(job.count, std::min(widest, share));
    return round_up(ceil_div(job.count, panels), kTileCols);
  }

  static Index block_depth(const BasisShape& s) {
    return Slots::kDepth * (s.rank <= kLowRank ? 24 : s.rank <= 128 ? 48 : 96);
  }

  static Index stage_floats(const BasisShape& s, Index) { return block_depth(s) * kTileCols; }

  // Coefficients are stored as one rank x kTileCols matrix for each tile of columns.
  static Index coefficient_floats(const BasisShape& s, Index count) { return round_up(count, kTileCols) * s.rank; }

  template <class T>
  static void run(const Panel& panel, const Panel* next, float* scratch) {
    const Job& job = *panel.job;
    const BasisShape& s = job.basis;
    const Index depth = block_depth(s);
    const auto block_at = [&](Index begin) -> Block {
      return {static_cast<T*>(job.data) + begin * job.stride + panel.first, s.dtype, job.stride, panel.count, begin,
              std::min(begin + depth, s.width)};
    };
    Coefficients sums(scratch + stage_floats(s, panel.count), coefficient_floats(s, panel.count),
                      ceil_div(s.width, depth));
    for (Index begin = 0; begin < s.width; begin += depth) {
      Lookahead lookahead = look_at<T>(panel, begin + depth, panel);
      first_product<T>(s, job.packed, block_at(begin), sums.for_next_block(), scratch, lookahead);
    }
    float* coefficients = sums.total();
    meet_panels_anchors(panel, coefficients);
    if (job.mode == Mode::anchor) return;
    narrow(s, panel.count, coefficients);
    for (Index begin = round_up(s.width, depth) - depth; begin >= 0; begin -= depth) {
      Lookahead lookahead = begin > 0 ? look_at<T>(panel, begin - depth, panel)
                            : next    ? look_at<T>(*next, 0, panel)
                                      : Lookahead();
      second_product<T>(s, job.packed, block_at(begin), coefficients, Update::of(job), lookahead, -depth);
    }
  }

  template <class T>
  GPM_NOINLINE static void first_product(const BasisShape& s, const float* packed, const Block& block, float* out,
                                         float* stage, Lookahead& lookahead) {
    const Index rank = s.rank, cols = block.count, stride = block.stride;
    const Index rows = block.end - block.begin, steps = slots_for(rows);
    const T* g = static_cast<const T*>(block.data);
    const float* basis = packed + slots_for(block.begin) * round_up(rank, kTileRows);
    // Rows that lie an odd number of cache lines apart do not evict each other from L1.
    const bool is_readable = std::is_same_v<T, float> && Slots::kDepth == 1 &&
                             (rank <= kLowRank || stride % (2 * kLineFloats) == kLineFloats);
    Upcoming upcoming(basis, slots_for(block_depth(s)) * round_up(rank, kTileRows), kTileRows, ceil_div(cols, kTileCols));
    for (Index col = 0; col < cols; col += kTileCols) {
      const bool in_place = is_readable && cols - col >= kTileCols;
      if (!in_place) Slots::stage_rows(g + col, stride, rows, cols - col, stage);
      const float* b = in_place ? reinterpret_cast<const float*>(g + col) : stage;
      for (Index j = 0; j < rank; j += kTileRows, upcoming.advance(steps)) {
        with_constant<kTileRows>(rank - j, [&](auto tile_rows) {
          add_product<decltype(tile_rows)::value>(Interleaved{basis + j * steps}, b, in_place ? stride : kTileCols,
                                                  steps, out + col * rank + j * kTileCols, lookahead, upcoming);
        });
      }
    }
  }

  static void meet_panels_anchors(const Panel& panel, float* coefficients) {
    const Job& job = *panel.job;
    for (Index c = 0; c < panel.count; ++c) {
      meet_anchors<kTileCols>(job, panel.first + c,
                              coefficients + (c - c % kTileCols) * job.basis.rank + c % kTileCols);
    }
  }

  static void narrow(const BasisShape& s, Index count, float* coefficients) {
    for (Index col = 0; col < count; col += kTileCols) Slots::narrow_rows(coefficients + col * s.rank, s.rank);
  }

  // The block begins at a multiple of kTileRows, and the next one `to_next` rows from there.
  template <class T>
  GPM_NOINLINE static void second_product(const BasisShape& s, const float* packed, const Block& block,
                                          const float* coefficients, Update update, Lookahead& lookahead,
                                          Index to_next) {
    const Index rank = s.rank, steps = slots_for(rank);
    const Index rows = block.end - block.begin, cols = block.count, stride = block.stride;
    const float* basis = packed + first_floats(s) + block.begin * steps;
    T* g = static_cast<T*>(block.data);
    Upcoming upcoming(basis, to_next * steps, kTileRows, ceil_div(cols, kTileCols));
    for (Index col = 0; col < cols; col += kTileCols) {
      for (Index row = 0; row < rows; row += kTileRows, upcoming.advance(steps)) {
        with_constant<kTileRows>(rows - row, [&](auto tile_rows) {
          update_tile<decltype(tile_rows)::value>(Interleaved{basis + row * steps}, coefficients + col * rank, steps,
                                                  g + row * stride + col, stride, cols - col, update, lookahead,
                                                  upcoming);
        });
      }
    }
  }

 private:
  // Up to this rank memory limits the speed: blocks are shallow, and fp32 is read where it lies.
  static constexpr Index kLowRank = 24;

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
};
