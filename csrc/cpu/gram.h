// The sums that bases are made from: the Gram matrix and the sketch, on the projection's micro-kernel.
//
// A panel of the rows that count is widened, scaled, measured and normalised in one pass, into strips
// of 64 columns. The sketch's coefficients are strips of the same form, so the Gram matrix is the
// sketch with the panel in their place. fp32 chains are 64 long, and panels add up in fp64.

class Gram {
 public:
  // Every thread of a parallel region calls this, with the same arguments.
  static void run(const GramJob& job, const Index* kept, Index count, float* scratch) {
    const Index strips = ceil_div(job.width, kStrip), out_strips = ceil_div(job.columns, kStrip);
    for (Index first = 0; first < count; first += kGramPanel) {
      const Index rows = std::min(kGramPanel, count - first), strip_floats = rows * kStrip;
      float* left = scratch;
      float* right = job.probe ? left + strips * strip_floats : left;
#pragma omp for schedule(static)
      for (Index r = 0; r < rows; ++r) {
        const auto stage = job.dtype == Dtype::f32 ? stage_row<float>
                           : job.dtype == Dtype::bf16 ? stage_row<Bf16> : stage_row<F16>;
        stage(job, kept[first + r], left + r * kStrip, strip_floats);
      }
      if (job.probe) {
        const Index groups = ceil_div(rows, kGroup);
#pragma omp for schedule(dynamic)
        for (Index task = 0; task < out_strips * groups; ++task) {
          const Index strip = task % out_strips, r = task / out_strips * kGroup;
          probe_rows(job, kept + first + r, std::min(kGroup, rows - r), left + r * kStrip, strip_floats, strip,
                     right + strip * strip_floats + r * kStrip);
        }
      }
      if (job.sums) {
#pragma omp for schedule(dynamic, 2)
        for (Index task = 0; task < strips * out_strips; ++task) {
          const Index i = task / out_strips, j = task % out_strips;
          if (job.probe || j <= i) add_block(job, i, j, left + i * strip_floats, right + j * strip_floats, rows);
        }
      }
    }
  }

 private:
  static constexpr Index kStrip = kGramStrip, kGroup = 258;  // rows that share a block of the probe

  struct DownStrip {
    const float* data;
    GPM_INLINE Vec load(int row) const { return Vec::broadcast(data[row]); }
    GPM_INLINE void advance(Index steps) { data += kStrip * steps; }
  };

  struct AlongStrip {
    const float* data;
    GPM_INLINE Vec load(int row) const { return Vec::broadcast(data[row * kStrip]); }
    GPM_INLINE void advance(Index steps) { data += steps; }
  };

  template <class T>
  static void stage_row(const GramJob& job, Index row, float* out, Index strip_floats) {
    const T* in = static_cast<const T*>(job.rows) + row * job.stride;
    const Vec zero = Vec::broadcast(0.0f), factor = Vec::broadcast(job.factors[row]);
    const Index strips = ceil_div(job.width, kStrip);
    double lanes[Vec::kLanes] = {}, energy = 0;
    for (Index s = 0; s < strips; ++s) {
      float* run = out + s * strip_floats;
      const Index length = std::min(kStrip, job.width - s * kStrip);
      if (length < kStrip) std::fill_n(run, kStrip, 0.0f);
      Slots::stage_run(in + s * kStrip, length, run);
      Vec squares = zero;
      for (Index i = 0; i < kStrip; i += Vec::kLanes) {
        const Vec x = Vec::fma(Vec::load(run + i), factor, zero);
        x.store(run + i);
        squares = Vec::fma(x, x, squares);
      }
      float part[Vec::kLanes];
      squares.store(part);
      for (Index i = 0; i < Vec::kLanes; ++i) lanes[i] += part[i];
    }
    for (const double lane : lanes) energy += lane;
    job.energies[row] = static_cast<float>(energy);
    if (!job.normalize || energy == 0) return;
    const Vec to_unit = Vec::broadcast(static_cast<float>(1 / __builtin_sqrt(energy)));
    for (Index s = 0; s < strips; ++s) {
      float* run = out + s * strip_floats;
      for (Index i = 0; i < kStrip; i += Vec::kLanes) Vec::fma(Vec::load(run + i), to_unit, zero).store(run + i);
    }
  }

  template <int Rows, class A>
  GPM_NOINLINE static void add_tile(A a, const float* b, Index steps, float* out, Upcoming upcoming) {
    Lookahead none;
    Tile<Rows> tile;
    tile.multiply(a, b, kStrip, steps, none, upcoming);
    GPM_UNROLL for (int r = 0; r < Rows; ++r) {
      GPM_UNROLL for (int v = 0; v < kTileVecs; ++v) {
        float* at = out + r * kStrip + v * Vec::kLanes;
        Vec::add(Vec::load(at), tile.sums[r][v]).store(at);
      }
    }
  }

  // out (rows x kStrip) += A b, where the rows of A start `row_step` apart.
  template <class A>
  static void add_strip(const float* a, Index row_step, Index rows, const float* b, Index steps, float* out,
                        Upcoming upcoming) {
    for (Index r = 0; r < rows; r += kTileRows, upcoming.advance(steps)) {
      for (Index col = 0; col < kStrip; col += kTileCols) {
        with_constant<kTileRows>(rows - r, [&](auto tile_rows) {
          add_tile<decltype(tile_rows)::value>(A{a + r * row_step}, b + col, steps, out + r * kStrip + col, upcoming);
        });
      }
    }
  }

  // One strip of the coefficients, for some rows of the panel.
  static void probe_rows(const GramJob& job, const Index* kept, Index rows, const float* left,
                         Index strip_floats, Index strip, float* out) {
    const Index col = strip * kStrip, cols = std::min(kStrip, job.columns - col);
    alignas(kLineBytes) float block[kStrip * kStrip] = {};
    std::fill_n(out, rows * kStrip, 0.0f);
    for (Index along = 0; along < job.width; along += kStrip, left += strip_floats) {
      const Index steps = std::min(kStrip, job.width - along);
      for (Index i = 0; i < steps; ++i) {
        Slots::stage_run(job.probe + (along + i) * job.columns + col, cols, block + i * kStrip);
      }
      add_strip<AlongStrip>(left, kStrip, rows, block, steps, out, Upcoming(left, strip_floats, kTileRows, 1));
    }
    for (Index r = 0; r < rows && job.coefficients; ++r) {
      std::copy_n(out + r * kStrip, cols, job.coefficients + kept[r] * job.columns + col);
    }
  }

  static void add_block(const GramJob& job, Index i, Index j, const float* left, const float* right, Index rows) {
    const Index height = std::min(kStrip, job.width - i * kStrip), cols = std::min(kStrip, job.columns - j * kStrip);
    double* corner = job.sums + i * kStrip * job.columns + j * kStrip;
    alignas(kLineBytes) float block[kStrip * kStrip] = {};
    for (Index r = 0; r < rows; r += kStrip) {
      const float* b = right + r * kStrip;
      add_strip<DownStrip>(left + r * kStrip, 1, height, b, std::min(kStrip, rows - r), block,
                           Upcoming(b, kStrip * kStrip, kTileRows, 1));
    }
    for (Index r = 0; r < height; ++r) {
      for (Index c = 0; c < cols; ++c) corner[r * job.columns + c] += job.gain * block[r * kStrip + c];
    }
  }
};
