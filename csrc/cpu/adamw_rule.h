// AdamW's element-wise update, on a rectangle of a matrix. The square root and the division are the
// exact ones: their fast estimates differ between processors, and replicas must stay equal.

class AdamWRule {
 public:
  static constexpr Index kStepsPerVec = 2;  // about what a vector costs, in steps of the micro-kernel

  explicit AdamWRule(const UpdateJob& job)
      : job_(job),
        numbers_{static_cast<float>((job.group.maximize ? -1 : 1) / job.grad_scale),
                 static_cast<float>(1 - job.group.beta1),
                 static_cast<float>(job.group.beta2),
                 static_cast<float>(1 - job.group.beta2),
                 static_cast<float>(1 / std::sqrt(1 - std::pow(job.group.beta2, job.step))),
                 static_cast<float>(job.group.eps),
                 static_cast<float>(1 - job.group.lr * job.group.weight_decay),
                 static_cast<float>(-job.group.lr / (1 - std::pow(job.group.beta1, job.step)))} {}

  // The buffer brings what the projection adds to the gradient, and takes the new weights. An fp32
  // weight takes them too.
  template <class T>
  GPM_NOINLINE void update(const Runs& runs, Lookahead& lookahead) const {
    const Index at = offset_of(job_, runs.vector, runs.entry), stride = job_.stride;
    const Index rest = runs.length % Vec::kLanes, whole = runs.length - rest;
    const T* g = static_cast<const T*>(job_.gradient) + at;
    T* const state[3] = {static_cast<T*>(job_.data) + at, static_cast<T*>(job_.exp_avg) + at,
                         static_cast<T*>(job_.exp_avg_sq) + at};
    const Noise noise(job_, runs.vector, runs.entry);
    const Numbers numbers = numbers_;
    const bool is_stochastic = job_.seed.has_value();
    // Each vector is finished during the next one, which keeps the divider busy. The first finds a blank.
    T blank_weight[Vec::kLanes];
    float blank_buffer[Vec::kLanes];
    const Vec one = Vec::broadcast(1.0f);
    Pending<T> pending{one, one, one, blank_weight, blank_buffer};
    Index wait = lookahead.wait;
    for (Index row = 0; row < runs.rows; ++row) {
      float* buffer = runs.buffer + row * runs.buffer_stride;
      for (Index col = 0, i = row * stride; col < whole; col += Vec::kLanes, i += Vec::kLanes) {
        if (__builtin_expect((wait -= kStepsPerVec * Lookahead::kStep) < 0, 0)) wait += lookahead.fetch();
        // Runs are too short for the hardware to bring them into L1 in time.
        GPM_UNROLL for (int m = 0; m < 4; ++m) prefetch_to_l1((m < 3 ? state[m] : g) + i, 2 * stride);
        const Pending<T> next = begin(numbers, g + i, state[0] + i, state[1] + i, state[2] + i, buffer + col,
                                      is_stochastic, [&] { return noise.at(row, col); });
        pending.finish(numbers);
        pending = next;
      }
    }
    pending.finish(numbers);
    lookahead.wait = wait;
    // A vector that the matrix's edge cuts goes through copies, so nothing past the edge is touched.
    for (Index row = 0; rest && row < runs.rows; ++row) {
      const Index i = row * stride + whole;
      float* buffer = runs.buffer + row * runs.buffer_stride + whole;
      T edge[4][Vec::kLanes] = {};
      for (int m = 0; m < 4; ++m) std::memcpy(edge[m], (m < 3 ? state[m] : g) + i, rest * sizeof(T));
      std::fill(buffer + rest, buffer + Vec::kLanes, 0.0f);
      const auto draw = [&] { return noise.at(row, whole); };
      begin(numbers, edge[3], edge[0], edge[1], edge[2], buffer, is_stochastic, draw).finish(numbers);
      for (int m = 0; m < 3; ++m) std::memcpy(state[m] + i, edge[m], rest * sizeof(T));
    }
  }

  // Rounds the corrected weights in the buffer into a half-precision weight.
  template <class T>
  GPM_NOINLINE void store(const Runs& runs) const {
    const Noise noise(job_, runs.vector, runs.entry);
    const bool is_stochastic = job_.seed.has_value();
    const Index length = runs.length;
    for (Index row = 0; row < runs.rows; ++row) {
      T* w = static_cast<T*>(job_.data) + offset_of(job_, runs.vector, runs.entry) + row * job_.stride;
      const float* buffer = runs.buffer + row * runs.buffer_stride;
      for (Index col = 0; col < length; col += Vec::kLanes) {
        const Vec x = Vec::load(buffer + col);
        T edge[Vec::kLanes];
        T* const out = col + Vec::kLanes <= length ? w + col : edge;
        is_stochastic ? store_stochastically(x, noise.at(row, col), out) : x.store(out);
        if (out == edge) std::memcpy(w + col, edge, (length - col) * sizeof(T));
      }
    }
  }

 private:
  struct Numbers {
    float gradient_factor, rest1, beta2, rest2, root_correction, eps, decay, step_size;
  };

  // A vector whose averages are stored, and whose weights wait for the square root.
  template <class T>
  struct Pending {
    Vec exp_avg, root, decayed;
    T* weight;
    float* buffer;

    GPM_INLINE void finish(const Numbers& n) const {
      const Vec size = Vec::fma(root, Vec::broadcast(n.root_correction), Vec::broadcast(n.eps));
      const Vec w = Vec::fma({exp_avg.v / size.v}, Vec::broadcast(n.step_size), decayed);
      w.store(buffer);
      if constexpr (std::is_same_v<T, float>) w.store(weight);
    }
  };

  // Every sum of a product is a written-out fma, so that the compiler has nothing to contract.
  template <class T, class Draw>
  static GPM_INLINE Pending<T> begin(const Numbers& n, const T* gradient, T* weight, T* exp_avg, T* exp_avg_sq,
                                     float* buffer, bool is_stochastic, Draw draw) {
    const Vec g{Vec::add(Vec::load(gradient), Vec::load(buffer)).v * n.gradient_factor};
    Vec m = Vec::load(exp_avg), v = Vec::load(exp_avg_sq);
    m = Vec::fma(Vec::fma(m, Vec::broadcast(-1.0f), g), Vec::broadcast(n.rest1), m);
    v = Vec::fma({g.v * n.rest2}, g, {v.v * n.beta2});
    const Pending<T> pending{m, Vec::sqrt(v), {Vec::load(weight).v * n.decay}, weight, buffer};
    if (sizeof(T) == 2 && is_stochastic) {
      const Bits bits = draw();
      store_stochastically(m, bits >> 8, exp_avg);
      store_stochastically(v, bits >> 16, exp_avg_sq);
    } else {
      m.store(exp_avg);
      v.store(exp_avg_sq);
    }
    return pending;
  }

  const UpdateJob& job_;
  Numbers numbers_;
};
