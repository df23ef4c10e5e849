// RowAdamW's whole step for one panel of vectors, in two sweeps along d:
//
//   1. sum G M and each vector's squares, which give its second moment and so its rate;
//   2. put -(G M) Mt into a buffer, and update the first moment and the weights from it.
//
// A step that restores also sums the old W M, and the second sweep has a second buffer for its excess.

class RowAdamWPanel : public StepPanel<3> {
 public:
  using StepPanel::StepPanel;

  static Index size(const Job& job, Index share) {
    const BasisShape& s = job.basis;
    if (s.transposed) return columns_in_panel(job, share);
    // Where memory limits the speed, two panels of long rows would crowd L2.
    const bool is_long = s.rank <= 24 && s.dtype == Dtype::f32 && s.width >= 2048;
    return rows_in_panel(s, is_long ? kTileRows : share, /*low_rank=*/48);
  }

  Index scratch_floats() const { return stage_size() + 2 * sums_size() + 2 * (buffer_floats_ + squares_size()); }

  template <class T>
  void run(const Panel* next, float* scratch) {
    if (!shape_.transposed) {
      const Block all = block_of<T>(job_.data, 0, shape_.width);
      const Index sums = product_steps(all, fast_) + job_.restores * product_steps(all, kProducts);
      lookahead_ = look_at_next<T>(next, sums + update_steps(all));
    }
    stage_ = scratch;
    float* const sums = stage_ + stage_size();
    buffers_ = sums + 2 * sums_size();
    const RowAdamWRule rule(job_);
    const float* excess = job_.restores ? sum_excess<T>(rule.decay(), sums + sums_size()) : nullptr;

    Coefficients squares(buffers_ + 2 * buffer_floats_, RowAdamWRule::floats_for(shape_, panel_.count), blocks_);
    float* const gradient_part = sum_gradient<T>(sums, [&](const Block& block) {
      const T* g = static_cast<const T*>(block.data);
      rule.add_squares(g, rows_of(block), length_of(block), job_.stride, squares.for_next_block());
    });
    float* const rates = squares.total();
    take_rates(rule, gradient_part, rates);
    fast_.narrow(shape_, panel_.count, gradient_part);
    update<T>(rule, gradient_part, excess, rates, next);
  }

 private:
  // Returns the coefficients whose product, taken from the decayed weights, leaves W M = A.
  template <class T>
  const float* sum_excess(float decay, float* scratch) {
    Coefficients sums(scratch, coefficient_floats(shape_, panel_.count), blocks_);
    for (Index begin = 0; begin < shape_.width; begin += depth_) {
      const Block block = block_of<T>(job_.data, begin, depth_);
      if (shape_.transposed) {
        const bool is_last = block.end == shape_.width;
        lookahead_ = look_at<T>(is_last ? job_.gradient : job_.data, is_last ? 0 : block.end, depth_, product_steps(block, kProducts));
      }
      sum_block(shape_, job_.packed, block, sums.for_next_block(), stage_, lookahead_);
    }
    float* total = sums.total();
    take_excess(total);
    const Index stride = shape_.transposed ? kTileCols : 1;
    for (Index at = 0; decay != 1 && at < panel_.count; ++at) {
      const float* anchors = job_.anchors + (panel_.first + at) * shape_.rank;
      float* own = total + first_coefficient(at);
      for (Index j = 0; j < shape_.rank; ++j, own += stride) *own = std::fma(decay, *own, (decay - 1) * anchors[j]);
    }
    fast_.narrow(shape_, panel_.count, total);
    return total;
  }

  template <class T>
  void update(const RowAdamWRule& rule, const float* gradient_part, const float* excess, const float* rates,
              const Panel* next) {
    for (Index begin = 0; begin < shape_.width; begin += depth_) {
      const Block block = block_of<T>(job_.data, begin, depth_);
      if (shape_.transposed) {
        const Index steps = update_steps(block);
        lookahead_ = block.end < shape_.width ? look_at_all<T>(block.end, depth_, steps) : look_at_next<T>(next, steps);
      }
      for (Index first = 0; first < panel_.count; first += kPiece) {
        const Block buffer = buffer_of(block, first, 0);
        const Index skipped = coefficient_floats(shape_, first);
        const float* own = rates + RowAdamWRule::floats_for(shape_, first);
        fast_.subtract(shape_, fast_basis_, buffer, gradient_part + skipped, /*overwrite=*/true, lookahead_);
        if (excess) {
          fast_.subtract(shape_, fast_basis_, buffer_of(block, first, 1), excess + skipped, /*overwrite=*/true, lookahead_);
          rule.update<T, true>(runs_of(buffer, first), own, buffer_floats_, lookahead_);
        } else {
          rule.update<T, false>(runs_of(buffer, first), own, 0, lookahead_);
        }
      }
    }
  }

  void take_rates(const RowAdamWRule& rule, const float* coefficients, float* squares) const {
    float* const inside = squares + squares_size();
    std::fill_n(inside, squares_size(), 0.0f);
    if (shape_.transposed) {
      for (Index at = 0; at < panel_.count; at += kTileCols) {
        const Index length = std::min(kTileCols, panel_.count - at);
        rule.add_squares(coefficients + first_coefficient(at), shape_.rank, length, kTileCols, inside + at);
      }
    } else {  // the padding holds zeros
      rule.add_squares(coefficients, panel_.count, first_coefficient(1), first_coefficient(1), inside);
    }
    for (Index at = 0; at < panel_.count; ++at) rule.take_rate(panel_.first, at, inside, squares);
  }

  Index first_coefficient(Index at) const {
    const Index in_tile = shape_.transposed ? at % kTileCols : 0;
    return coefficient_floats(shape_, at - in_tile) + in_tile;
  }

  Index squares_size() const { return Coefficients::scratch_floats(RowAdamWRule::floats_for(shape_, panel_.count), blocks_); }
  Index update_steps(const Block& block) const {
    return (1 + job_.restores) * product_steps(block, fast_) + vectors_of(block) * RowAdamWRule::kStepsPerVec;
  }
};
