// The whole step for one panel of vectors, in three sweeps along d:
//
//   1. sum G M;
//   2. put -(G M) Mt into a buffer, run AdamW over it, which leaves the new weights there, and sum W M;
//   3. subtract (W M - A) Mt.
//
// The buffer holds one piece of one block, and stays in L1. An fp32 weight is corrected in place.
// Half-precision weights wait in fp32, each piece in its own buffer, and are rounded after that.
//
// Memory is fast only in long runs. So a panel of rows prefetches all of the next panel, and a panel
// of columns is wide, prefetches a block ahead, and reads G and W a second time from L3.

class AdamWPanel {
 public:
  static Index size(const Job& job, Index share) {
    const BasisShape& s = job.basis;
    if (!s.transposed) {
      // Few rows keep the four matrices in L2, but each panel reads the whole basis again.
      const bool is_small = s.rank <= 128 && s.width * s.rank < kLargeBasis;
      return std::min<Index>(is_small ? 12 : s.rank <= 384 ? 24 : 48, round_up(share, kTileRows));
    }
    Index widest = std::clamp<Index>(96 * 1024 / s.rank, 384, 1024);
    if (s.dtype != Dtype::f32) widest = std::clamp(kMostWaitingFloats / s.width, kPiece, widest);
    return round_up(ceil_div(job.count, ceil_div(job.count, std::min(widest, share))), kTileCols);
  }

  AdamWPanel(const Panel& panel, const Products& bf16)
      : panel_(panel),
        job_(static_cast<const UpdateJob&>(*panel.job)),
        shape_(job_.basis),
        fast_(job_.packed_bf16 ? bf16 : kProducts),
        fast_basis_(job_.packed_bf16 ? job_.packed_bf16 : job_.packed),
        depth_(block_depth(shape_)),
        blocks_(ceil_div(shape_.width, depth_)) {
    const Block largest{nullptr, Dtype::f32, 0, std::min(kPiece, panel.count), 0, std::min(depth_, shape_.width)};
    // An odd number of cache lines, so that the buffer's rows fall into different sets of L1.
    buffer_stride_ = (ceil_div(length_of(largest), kLineFloats) | 1) * kLineFloats;
    buffer_floats_ = buffer_stride_ * rows_of(largest);
  }

  Index scratch_floats() const {
    const Index buffers = shape_.dtype == Dtype::f32 ? 1 : blocks_ * ceil_div(panel_.count, kPiece);
    return stage_size() + 2 * sums_size() + buffers * buffer_floats_;
  }

  template <class T>
  void run(const Panel* next, float* scratch) {
    if (next && !shape_.transposed) {
      const Block all = block_of<T>(job_.data, 0, shape_.width);
      const Index steps = 2 * product_steps(all, fast_) + update_steps(all);
      lookahead_ = AdamWPanel(*next, fast_).look_at_all<T>(0, next->job->basis.width, steps);
    }
    stage_ = scratch;
    float* const sums = stage_ + stage_size();
    buffers_ = sums + 2 * sums_size();
    const AdamWRule rule(job_);
    const float* gradient_part = sum_gradient<T>(sums);
    const float* drift = update<T>(rule, gradient_part, sums + sums_size());
    correct<T>(rule, drift, next);
  }

 private:
  static constexpr Index kPiece = 128;                     // vectors
  static constexpr Index kMostWaitingFloats = 512 * 1024;  // half-precision weights, in one panel
  static constexpr Index kLargeBasis = 1024 * 1024;        // entries; packed twice, they crowd L3

  template <class T>
  const float* sum_gradient(float* scratch) {
    const Index depth = fast_.block_depth(shape_);
    Coefficients sums(scratch, coefficient_floats(shape_, panel_.count), blocks_);
    for (Index begin = 0; begin < shape_.width; begin += depth) {
      const Block block = block_of<T>(job_.gradient, begin, depth);
      if (shape_.transposed) {
        const Index steps = product_steps(block, fast_);
        lookahead_ = block.end < shape_.width ? look_at<T>(job_.gradient, block.end, depth, steps)
                                              : look_at_all<T>(0, depth_, steps);
      }
      fast_.sum(shape_, fast_basis_, block, sums.for_next_block(), stage_, lookahead_);
    }
    float* total = sums.total();
    fast_.narrow(shape_, panel_.count, total);
    return total;
  }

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
        const Block buffer = buffer_of(block, first);
        const Index skipped = coefficient_floats(shape_, first);
        fast_.subtract(shape_, fast_basis_, buffer, gradient_part + skipped, /*overwrite=*/true, lookahead_);
        rule.update<T>(runs_of(buffer, first), lookahead_);
        sum_block(shape_, job_.packed, buffer, out + skipped, stage_, lookahead_);
      }
    }
    float* total = sums.total();
    (shape_.transposed ? Columns::meet_panels_anchors : Rows::meet_panels_anchors)(panel_, total);
    if (job_.slack > 0) damp(total, coefficient_floats(shape_, panel_.count), job_.slack);
    fast_.narrow(shape_, panel_.count, total);
    return total;
  }

  template <class T>
  void correct(const AdamWRule& rule, const float* drift, const Panel* next) {
    for (Index begin = 0; begin < shape_.width; begin += depth_) {
      const Block block = block_of<T>(job_.data, begin, depth_);
      if (shape_.transposed) {
        const Index steps = product_steps(block, fast_);
        lookahead_ = block.end < shape_.width ? look_at<T>(job_.data, block.end, depth_, steps)
                     : next                   ? AdamWPanel(*next, fast_).look_at_start<T>(steps)
                                              : Lookahead();
      }
      if constexpr (std::is_same_v<T, float>) {
        fast_.subtract(shape_, fast_basis_, block, drift, /*overwrite=*/false, lookahead_);
      } else {
        for (Index first = 0; first < panel_.count; first += kPiece) {
          const Block buffer = buffer_of(block, first);
          const float* own = drift + coefficient_floats(shape_, first);
          fast_.subtract(shape_, fast_basis_, buffer, own, /*overwrite=*/false, lookahead_);
          rule.store<T>(runs_of(buffer, first));
        }
      }
    }
  }

  Index stage_size() const {
    return std::max(stage_floats(shape_, panel_.count), fast_.stage_floats(shape_, panel_.count));
  }
  Index sums_size() const { return Coefficients::scratch_floats(coefficient_floats(shape_, panel_.count), blocks_); }

  // A block as it lies in memory.
  Index rows_of(const Block& block) const { return shape_.transposed ? block.end - block.begin : block.count; }
  Index length_of(const Block& block) const { return shape_.transposed ? block.count : block.end - block.begin; }

  // The work on a block in steps of the micro-kernel, which pace the prefetches.
  Index product_steps(const Block& block, const Products& products) const {
    return rows_of(block) * length_of(block) * shape_.rank / (kTileRows * kTileCols * products.values_per_slot);
  }
  Index update_steps(const Block& block) const {
    return product_steps(block, fast_) + product_steps(block, kProducts) +
           rows_of(block) * length_of(block) / Vec::kLanes * AdamWRule::kStepsPerVec;
  }

  template <class T>
  T* at(const void* matrix, Index entry) const {
    return static_cast<T*>(const_cast<void*>(matrix)) + offset_of(job_, panel_.first, entry);
  }

  template <class T>
  Block block_of(const void* matrix, Index begin, Index depth) const {
    return {at<T>(matrix, begin), shape_.dtype, job_.stride, panel_.count, begin, std::min(begin + depth, shape_.width)};
  }

  // The buffer for the piece of a block that begins at the panel's vector `first`.
  Block buffer_of(const Block& block, Index first) const {
    const Index position = block.begin / depth_ * ceil_div(panel_.count, kPiece) + first / kPiece;
    float* own = buffers_ + (shape_.dtype == Dtype::f32 ? 0 : position * buffer_floats_);
    return {own, Dtype::f32, buffer_stride_, std::min(kPiece, panel_.count - first), block.begin, block.end};
  }

  Runs runs_of(const Block& buffer, Index first) const {
    return {panel_.first + first, buffer.begin, rows_of(buffer), length_of(buffer), static_cast<float*>(buffer.data),
            buffer.stride};
  }

  template <class T>
  Lookahead look_at(const void* matrix, Index begin, Index depth, Index steps) const {
    const Block block = block_of<T>(matrix, begin, depth);
    return Lookahead(static_cast<const T*>(block.data), rows_of(block), length_of(block), job_.stride, steps);
  }

  template <class T>
  Lookahead look_at_start(Index steps) const {
    return look_at<T>(job_.gradient, 0, depth_, steps);
  }

  template <class T>
  Lookahead look_at_all(Index begin, Index depth, Index steps) const {
    const Block block = block_of<T>(job_.data, begin, depth);
    const std::array<const T*, 4> starts{at<T>(job_.data, begin), at<T>(job_.exp_avg, begin),
                                         at<T>(job_.exp_avg_sq, begin), at<T>(job_.gradient, begin)};
    return Lookahead(starts, rows_of(block), length_of(block), job_.stride, steps);
  }

  const Panel& panel_;
  const UpdateJob& job_;
  const BasisShape& shape_;
  const Products& fast_;  // for all products but W M
  const float* fast_basis_;
  Index depth_, blocks_, buffer_stride_, buffer_floats_;
  float *stage_ = nullptr, *buffers_ = nullptr;
  Lookahead lookahead_;
};

Index adamw_scratch_floats(const Panel& panel, const Products& bf16) { return AdamWPanel(panel, bf16).scratch_floats(); }

void run_adamw_panel(const Panel& panel, const Panel* next, const Products& bf16, float* scratch) {
  AdamWPanel step(panel, bf16);
  switch (panel.job->basis.dtype) {
    case Dtype::f32: return step.run<float>(next, scratch);
    case Dtype::bf16: return step.run<Bf16>(next, scratch);
    case Dtype::f16: return step.run<F16>(next, scratch);
  }
}
