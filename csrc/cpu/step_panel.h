// What the panels of all fused steps share: blocks, buffers, the sum G M, and prefetching.
//
// A buffer holds one piece of one block in fp32, and stays in L1. Memory is fast only in long runs.
// So a panel of rows prefetches all of the next panel, and a panel of columns is wide, prefetches a
// block ahead, and reads G a second time from L3.

inline Index offset_of(const Job& job, Index vector, Index entry) {
  return job.basis.transposed ? entry * job.stride + vector : vector * job.stride + entry;
}

// `rows` runs of `length` elements, from entry `entry` of vector `vector` on, and a buffer for them.
// The buffer's rows have room for whole vectors.
struct Runs {
  Index vector, entry, rows, length;
  float* buffer;
  Index buffer_stride;
};

// `Matrices` counts the weight, its gradient, and the moments that are as large as they are.
template <std::size_t Matrices>
class StepPanel {
 public:
  StepPanel(const Panel& panel, const Products& bf16)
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

 protected:
  static constexpr Index kPiece = 128;  // vectors

  // Few rows keep the matrices in L2, but each panel reads the whole basis again.
  static Index rows_in_panel(const BasisShape& s, Index share, Index low_rank) {
    const bool is_small = s.rank <= low_rank && s.width * s.rank < kLargeBasis;
    return std::min<Index>(is_small ? 12 : s.rank <= 384 ? 24 : 48, round_up(share, kTileRows));
  }

  static Index columns_in_panel(const Job& job, Index most) {
    const Index widest = std::min(most, std::clamp<Index>(96 * 1024 / job.basis.rank, 384, 1024));
    return round_up(ceil_div(job.count, ceil_div(job.count, widest)), kTileCols);
  }

  // Returns G M. `visit` sees each block of G while it is in L1.
  template <class T, class Visit>
  float* sum_gradient(float* scratch, Visit visit) {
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
      visit(block);
    }
    return sums.total();
  }

  // Turns W M into W M - A, damped.
  void take_excess(float* sums) const {
    (shape_.transposed ? Columns::meet_panels_anchors : Rows::meet_panels_anchors)(panel_, sums);
    if (job_.slack > 0) damp(sums, coefficient_floats(shape_, panel_.count), job_.slack);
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
  Index vectors_of(const Block& block) const { return rows_of(block) * length_of(block) / Vec::kLanes; }

  template <class T>
  T* at(const void* matrix, Index entry) const {
    return static_cast<T*>(const_cast<void*>(matrix)) + offset_of(job_, panel_.first, entry);
  }

  template <class T>
  Block block_of(const void* matrix, Index begin, Index depth) const {
    return {at<T>(matrix, begin), shape_.dtype, job_.stride, panel_.count, begin, std::min(begin + depth, shape_.width)};
  }

  // Buffer number `position`, for the piece of a block that begins at the panel's vector `first`.
  Block buffer_of(const Block& block, Index first, Index position) const {
    return {buffers_ + position * buffer_floats_, Dtype::f32, buffer_stride_, std::min(kPiece, panel_.count - first),
            block.begin, block.end};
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
  Lookahead look_at_all(Index begin, Index depth, Index steps) const {
    const Block block = block_of<T>(job_.data, begin, depth);
    const void* const matrices[] = {job_.data, job_.gradient, job_.exp_avg, job_.exp_avg_sq};
    std::array<const T*, Matrices> starts;
    for (std::size_t m = 0; m < Matrices; ++m) starts[m] = at<T>(matrices[m], begin);
    return Lookahead(starts, rows_of(block), length_of(block), job_.stride, steps);
  }

  // What the next panel reads first: all of its rows, or the first block of its gradient's columns.
  template <class T>
  Lookahead look_at_next(const Panel* next, Index steps) const {
    if (!next) return {};
    const StepPanel ahead(*next, fast_);
    return shape_.transposed ? ahead.template look_at<T>(ahead.job_.gradient, 0, ahead.depth_, steps)
                             : ahead.template look_at_all<T>(0, ahead.shape_.width, steps);
  }

  const Panel& panel_;
  const UpdateJob& job_;
  const BasisShape& shape_;
  const Products& fast_;  // for all products but W M
  const float* fast_basis_;
  Index depth_, blocks_, buffer_stride_, buffer_floats_;
  float *stage_ = nullptr, *buffers_ = nullptr;
  Lookahead lookahead_;

 private:
  static constexpr Index kLargeBasis = 1024 * 1024;  // entries; packed twice, they crowd L3
};

template <class Step>
Index step_scratch_floats(const Panel& panel, const Products& bf16) {
  return Step(panel, bf16).scratch_floats();
}

template <class Step>
void run_step(const Panel& panel, const Panel* next, const Products& bf16, float* scratch) {
  Step step(panel, bf16);
  switch (panel.job->basis.dtype) {
    case Dtype::f32: return step.template run<float>(next, scratch);
    case Dtype::bf16: return step.template run<Bf16>(next, scratch);
    case Dtype::f16: return step.template run<F16>(next, scratch);
  }
}

template <class Step>
constexpr RuleKernel rule_kernel(const char* name) {
  return {name, Step::size, step_scratch_floats<Step>, run_step<Step>};
}
