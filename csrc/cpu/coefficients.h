// A panel's coefficients G M. One long chain of additions misses the fp32 error bound, so they are
// summed block by block along d, and the blocks of a very wide layer in groups.

constexpr Index kChainSteps = 128;

class Coefficients {
 public:
  static Index scratch_floats(Index size, Index blocks) {
    return round_up(size, kLineFloats) * (blocks > kChainSteps ? 2 : 1);
  }

  Coefficients(float* scratch, Index size, Index blocks)
      : size_(round_up(size, kLineFloats)),
        total_(scratch),
        group_(blocks > kChainSteps ? scratch + size_ : scratch) {
    std::fill_n(scratch, scratch_floats(size, blocks), 0.0f);
  }

  float* for_next_block() {
    if (++blocks_ % kChainSteps == 0) close_group();
    return group_;
  }

  float* total() {
    close_group();
    return total_;
  }

 private:
  void close_group() {
    if (group_ == total_) return;
    for (Index i = 0; i < size_; i += Vec::kLanes) {
      Vec::add(Vec::load(total_ + i), Vec::load(group_ + i)).store(total_ + i);
    }
    std::fill_n(group_, size_, 0.0f);
  }

  Index size_;
  float* total_;
  float* group_;
  Index blocks_ = 0;
};

// Stores or subtracts the anchors of one vector, whose coefficients lie `Stride` apart.
template <Index Stride>
GPM_INLINE void meet_anchors(const Job& job, Index vector, float* coefficients) {
  const Index rank = job.basis.rank;
  if (job.mode == Mode::anchor) {
    for (Index j = 0; j < rank; ++j) job.anchors[vector * rank + j] = coefficients[j * Stride];
  } else if (job.mode == Mode::restore) {
    for (Index j = 0; j < rank; ++j) coefficients[j * Stride] -= job.anchors[vector * rank + j];
  }
}
