// AdamW's whole step for one panel of vectors, in three sweeps along d:
//
//   1. sum G M;
//   2. put -(G M) Mt into a buffer, run AdamW over it, which leaves the new weights there, and sum W M;
//   3. subtract (W M - A) Mt.
//
// An fp32 weight is corrected in place. Half-precision weights wait in fp32, each piece in its own
// buffer, and are rounded after that.

class AdamWPanel : public StepPanel<4> {
 public:
  using StepPanel::StepPanel;

  static Index size(const Job& job, Index share) {
    const BasisShape& s = job.basis;
    if (!s.transposed) return rows_in_panel(s, share, /*low_rank=*/128);
    return columns_in_panel(job, s.dtype == Dtype::f32 ? share : std::min(share, std::max(kMostWaitingFloats / s.width, kPiece)));
  }

  Index scratch_floats() const {
    const Index buffers = shape_.dtype == Dtype::f32 ? 1 : blocks_ * ceil_div(panel_.count, kPiece);
    return stage_size() + 2 * sums_size() + buffers * buffer_floats_;
  }

  template <class T>
  void run(const Panel* next, float* scratch) {
    if (!shape_.transposed) {
      const Block all = block_of<T>(job_.data, 0, shape_.width);
      lookahead_ = look_at_next<T>(next, 2 * product_steps(all, fast_) + update_steps(all));
    }
    stage_ = scratch;
    float* const sums = stage_ + stage_size();
    buffers_ = sums + 2 * sums_size();
    const AdamWRule rule(job_);
    float* const gradient_part = sum_gradient<T>(sums, [](const Block&) {});
    fast_.narrow(shape_, panel_.count, gradient_part);
    const float* drift = update<T>(rule, gradient_part, sums + sums_size());
    correct<T>(rule, drift, next);
  }

 private:
  static constexpr Index kMostWaitingFloats = 512 * 1024;  // half-precision weights, in one panel

  // Returns W M - A, damped. It is summed as a restore sums it, so an unchanged weight gives exact zeros.
  template <class T>
  const float* update(const AdamWRule& rule, const float* gradient_part, float* scratch) {
    Coefficients sums(scratch, coefficient_floats(shape_, panel_.count), blocks_);
    for (Index begin = 0; begin < shape_.width; begin += depth_) {
      const Block block = block_of<T>(job_.data, begin, depth_);
      if (shape_.transposed) {
        lookahead_ = block.end < shape_.width ? look_at_all<T>(block.end, depth_, update_steps(block)) : Lookahead();
      }
      float* const out = sums.for_next_block();
      for (Index first = 0; first < panel_.count; first += kPiece) {
        const Block buffer = buffer_for(block, first);
        const Index skipped = coefficient_floats(shape_, first);
        fast_.subtract(shape_, fast_basis_, buffer, gradient_part + skipped, /*overwrite=*/true, lookahead_);
        rule.update<T>(runs_of(buffer, first), lookahead_);
        sum_block(shape_, job_.packed, buffer, out + skipped, stage_, lookahead_);
      }
    }
    float* total = sums.total();
    take_excess(total);
    fast_.narrow(shape_, panel_.count, total);
    return total;
  }

  template <class T>
  void correct(const AdamWRule& rule, const float* drift, const Panel* next) {
    for (Index begin = 0; begin < shape_.width; begin += depth_) {
      const Block block = block_of<T>(job_.data, begin, depth_);
      if (shape_.transposed) {
        const Index steps = product_steps(block, fast_);
        lookahead_ = block.end < shape_.width ? look_at<T>(job_.data, block.end, depth_, steps) : look_at_next<T>(next, steps);
      }
      if constexpr (std::is_same_v<T, float>) {
        fast_.subtract(shape_, fast_basis_, block, drift, /*overwrite=*/false, lookahead_);
      } else {
        for (Index first = 0; first < panel_.count; first += kPiece) {
          const Block buffer = buffer_for(block, first);
          const float* own = drift + coefficient_floats(shape_, first);
          fast_.subtract(shape_, fast_basis_, buffer, own, /*overwrite=*/false, lookahead_);
          rule.store<T>(runs_of(buffer, first));
        }
      }
    }
  }

  Index update_steps(const Block& block) const {
    return product_steps(block, fast_) + product_steps(block, kProducts) + vectors_of(block) * AdamWRule::kStepsPerVec;
  }

  Block buffer_for(const Block& block, Index first) const {
    const Index position = block.begin / depth_ * ceil_div(panel_.count, kPiece) + first / kPiece;
    return buffer_of(block, first, shape_.dtype == Dtype::f32 ? 0 : position);
  }
};
