// RowAdamW's arithmetic outside the products: the sums of squares, each vector's rate, and the update.
//
// The squares and the rates lie as the update reads them. A row has a whole Vec, and a column one lane.

class RowAdamWRule {
 public:
  static constexpr Index kStepsPerVec = 1;  // about what a vector costs, in steps of the micro-kernel

  explicit RowAdamWRule(const UpdateJob& job)
      : job_(job),
        down_(job.basis.transposed ? 0 : Vec::kLanes),
        across_(job.basis.transposed ? 1 : 0),
        headroom_(headroom(job.basis.width)),
        step_size_(-job.group.lr / (1 - std::pow(job.group.beta1, job.step))),
        correction_(1 / (1 - std::pow(job.group.beta2, job.step))),
        numbers_{static_cast<float>((job.group.maximize ? -1 : 1) / job.grad_scale),
                 static_cast<float>(1 - job.group.beta1), static_cast<float>(1 - job.group.lr * job.group.weight_decay)} {}

  static Index floats_for(const BasisShape& s, Index count) {
    return round_up(s.transposed ? count : count * Vec::kLanes, kLineFloats);
  }

  float decay() const { return numbers_.decay; }

  template <class T>
  GPM_NOINLINE void add_squares(const T* g, Index rows, Index length, Index stride, float* sums) const {
    const Index whole = length - length % Vec::kLanes;
    const auto add = [](float* out, Vec x) { Vec::add(Vec::load(out), x).store(out); };
    if (across_) {
      for (Index col = 0; col < whole; col += Vec::kLanes) add(sums + col, squares_of(g + col, rows, stride));
    } else {
      for (Index row = 0; row < rows; ++row) {
        add(sums + row * down_, squares_of(g + row * stride, whole / Vec::kLanes, Vec::kLanes));
      }
    }
    for (Index row = 0; whole < length && row < rows; ++row) {
      T edge[Vec::kLanes] = {};
      std::memcpy(edge, g + row * stride + whole, (length - whole) * sizeof(T));
      add(sums + row * down_ + whole * across_, squares_of(edge, 1, 0));
    }
  }

  // Updates the second moment of the panel's vector `at`, and turns its squares into its rate.
  // `inside` has the squares of the coefficients, which are divided by the headroom.
  void take_rate(Index first, Index at, const float* inside, float* squares) const {
    const Index lanes = across_ ? 1 : Vec::kLanes;
    float* const own = squares + at * lanes;
    double whole = 0, part = 0;
    for (Index lane = 0; lane < lanes; ++lane) whole += own[lane], part += inside[at * lanes + lane];
    const double free = std::max(std::fma(part, -headroom_ * headroom_, whole), kEnergyFloor * whole);  // a NaN stays
    float& moment = static_cast<float*>(job_.exp_avg_sq)[first + at];
    const double mean = free / (job_.grad_scale * job_.grad_scale * job_.basis.width);
    moment = static_cast<float>(std::fma(job_.group.beta2, moment, (1 - job_.group.beta2) * mean));
    std::fill_n(own, lanes, static_cast<float>(step_size_ / (std::sqrt(moment * correction_) + job_.group.eps)));
  }

  // The buffer brings what the projection adds to the gradient. If the step restores, what that adds
  // to the decayed weights lies `to_restore` further on.
  template <class T, bool Restores>
  GPM_NOINLINE void update(const Runs& runs, const float* rates, Index to_restore, Lookahead& lookahead) const {
    const Index at = offset_of(job_, runs.vector, runs.entry), stride = job_.stride, across = across_;
    const Index rest = runs.length % Vec::kLanes, whole = runs.length - rest;
    const T* g = static_cast<const T*>(job_.gradient) + at;
    T* const state[2] = {static_cast<T*>(job_.data) + at, static_cast<T*>(job_.exp_avg) + at};
    const Noise noise(job_, runs.vector, runs.entry);
    const Numbers numbers = numbers_;
    const bool is_stochastic = job_.seed.has_value();
    Index wait = lookahead.wait;
    for (Index row = 0; row < runs.rows; ++row, rates += down_) {
      float* buffer = runs.buffer + row * runs.buffer_stride;
      Index col = 0, i = row * stride;
      const auto draw = [&] { return noise.at(row, col); };
      for (; col < whole; col += Vec::kLanes, i += Vec::kLanes) {
        if (__builtin_expect((wait -= kStepsPerVec * Lookahead::kStep) < 0, 0)) wait += lookahead.fetch();
        // Runs are too short for the hardware to bring them into L1 in time.
        GPM_UNROLL for (int m = 0; m < 3; ++m) prefetch_to_l1((m < 2 ? state[m] : g) + i, 2 * stride);
        step<T, Restores>(numbers, g + i, state[0] + i, state[1] + i, buffer + col, to_restore, rates + col * across,
                          is_stochastic, draw);
      }
      if (!rest) continue;
      // A vector that the matrix's edge cuts goes through copies, so nothing past the edge is touched.
      T edge[3][Vec::kLanes] = {};
      for (int m = 0; m < 3; ++m) std::memcpy(edge[m], (m < 2 ? state[m] : g) + i, rest * sizeof(T));
      for (Index part = 0; part <= Restores; ++part) {
        std::fill_n(buffer + part * to_restore + runs.length, Vec::kLanes - rest, 0.0f);
      }
      step<T, Restores>(numbers, edge[2], edge[0], edge[1], buffer + col, to_restore, rates + col * across, is_stochastic,
                        draw);
      for (int m = 0; m < 2; ++m) std::memcpy(state[m] + i, edge[m], rest * sizeof(T));
    }
    lookahead.wait = wait;
  }

 private:
  static constexpr double kEnergyFloor = 1e-3;  // `ENERGY_FLOOR` in gpm_fast/reference.py

  struct Numbers {
    float gradient_factor, rest1, decay;
  };

  // Four chains hide the latency of the sums.
  template <class T>
  static GPM_INLINE Vec squares_of(const T* g, Index count, Index stride) {
    Vec sums[4];
    GPM_UNROLL for (Vec& sum : sums) sum = Vec::broadcast(0.0f);
    const auto add = [&](Vec& sum, Index i) {
      const Vec x = Vec::load(g + i * stride);
      sum = Vec::fma(x, x, sum);
    };
    Index i = 0;
    for (; i + 4 <= count; i += 4) {
      GPM_UNROLL for (int chain = 0; chain < 4; ++chain) add(sums[chain], i + chain);
    }
    for (; i < count; ++i) add(sums[0], i);
    return Vec::add(Vec::add(sums[0], sums[1]), Vec::add(sums[2], sums[3]));
  }

  // Every sum of a product is a written-out fma, so that the compiler has nothing to contract.
  template <class T, bool Restores, class Draw>
  static GPM_INLINE void step(const Numbers& n, const T* gradient, T* weight, T* exp_avg, const float* buffer,
                              Index to_restore, const float* rate, bool is_stochastic, Draw draw) {
    const Vec g{Vec::add(Vec::load(gradient), Vec::load(buffer)).v * n.gradient_factor};
    Vec m = Vec::load(exp_avg), w = Vec::load(weight);
    m = Vec::fma(Vec::fma(m, Vec::broadcast(-1.0f), g), Vec::broadcast(n.rest1), m);
    if constexpr (Restores) {
      w = Vec::fma(w, Vec::broadcast(n.decay), Vec::fma(m, Vec::load(rate), Vec::load(buffer + to_restore)));
    } else {
      w = Vec::fma(m, Vec::load(rate), w);
    }
    if (sizeof(T) == 2 && is_stochastic) {
      const Bits bits = draw();
      store_stochastically(w, bits, weight);
      store_stochastically(m, bits >> 8, exp_avg);
    } else {
      w.store(weight);
      m.store(exp_avg);
    }
  }

  const UpdateJob& job_;
  Index down_, across_;  // from one row's rates to the next row's, and from one column's
  double headroom_, step_size_, correction_;
  Numbers numbers_;
};
