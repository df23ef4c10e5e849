// The micro-kernel multiplies 32-bit slots. Here a slot is one fp32 value, whatever G's dtype.
#define GPM_SLOTS_ARE_FP32

struct Slots {
  static constexpr Index kDepth = 1;  // neighbours along the summed axis that share a slot

  static GPM_INLINE Vec dot(Vec a, Vec b, Vec sum) { return Vec::fma(a, b, sum); }

  template <class Values>
  static float of(Values value_at) {
    return value_at(0);
  }

  static float value_in(float slot, Index) { return slot; }

  template <class T>
  static GPM_INLINE void store(Vec result, T* g) {
    result.store(g);
  }

  // Slots from a run of G that lies along the summed axis. Zeros fill the last vector.
  template <class T>
  static GPM_INLINE void stage_run(const T* in, Index length, float* out) {
    Index i = 0;
    for (; i + Vec::kLanes <= length; i += Vec::kLanes) Vec::load(in + i).store(out + i);
    if (i < length) {
      T edge[Vec::kLanes] = {};
      std::memcpy(edge, in + i, (length - i) * sizeof(T));
      Vec::load(edge).store(out + i);
    }
  }

  // Slots from one tile's width of rows that are summed over. Zeros stand for missing columns.
  template <class T>
  static void stage_rows(const T* g, Index stride, Index rows, Index cols, float* out) {
    constexpr Index kCols = kTileVecs * Vec::kLanes;
    if (cols >= kCols) {
      for (Index r = 0; r < rows; ++r) stage_run(g + r * stride, kCols, out + r * kCols);
    } else {
      std::fill_n(out, rows * kCols, 0.0f);
      for (Index r = 0; r < rows; ++r) stage_run(g + r * stride, cols, out + r * kCols);
    }
  }

  // The same two for fp32 coefficients, in place: these are slots already.
  static void narrow_run(float*, Index) {}
  static void narrow_rows(float*, Index) {}
};
