// As slots_fp32.h, but a slot is a pair of bf16 values, as on a GPU's tensor cores: the basis and the
// coefficients are rounded to bf16, and sums stay in fp32. These instructions flush denormals.

struct Slots {
  static constexpr Index kDepth = 2;

  static GPM_INLINE Vec dot(Vec a, Vec b, Vec sum) {
    return {_mm512_dpbf16_ps(sum.v, (__m512bh)a.v, (__m512bh)b.v)};
  }

  template <class Values>
  static float of(Values value_at) {
    const __m512 both = _mm512_zextps128_ps512(_mm_setr_ps(value_at(0), value_at(1), 0, 0));
    return _mm256_cvtss_f32((__m256)_mm512_cvtneps_pbh(both));
  }

  static float value_in(float slot, Index position) {
    std::uint32_t bits;
    std::memcpy(&bits, &slot, sizeof bits);
    bits = position ? bits & 0xffff0000u : bits << 16;
    std::memcpy(&slot, &bits, sizeof bits);
    return slot;
  }

  static GPM_INLINE void store(Vec result, float* g) { result.store(g); }
  static GPM_INLINE void store(Vec result, Bf16* g) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(g), (__m256i)_mm512_cvtneps_pbh(result.v));
  }

  template <class T>
  static GPM_INLINE void stage_run(const T* in, Index length, float* out) {
    for (Index i = 0; i < length; i += kValues) _mm512_storeu_si512(out + i / 2, load(in + i, length - i));
  }

  template <class T>
  static void stage_rows(const T* g, Index stride, Index rows, Index cols, float* out) {
    for (Index r = 0; r < rows; r += 2, g += 2 * stride, out += kCols) {
      const bool has_pair = r + 1 < rows;
      GPM_UNROLL for (Index c = 0; c < kCols; c += kValues) {
        const __m512i zero = _mm512_setzero_si512();
        interleave(c < cols ? load(g + c, cols - c) : zero,
                   c < cols && has_pair ? load(g + stride + c, cols - c) : zero, out + c);
      }
    }
  }

  static void narrow_run(float* values, Index length) {
    for (Index i = 0; i < length; i += Vec::kLanes) {
      store(Vec::load(values + i), reinterpret_cast<Bf16*>(values) + i);
    }
  }

  static void narrow_rows(float* values, Index rows) {
    for (Index r = 0; r < rows; r += 2) {
      for (Index c = 0; c < kCols; c += kValues) {
        const float* first = values + r * kCols + c;
        interleave(rounded(first), r + 1 < rows ? rounded(first + kCols) : _mm512_setzero_si512(),
                   values + r / 2 * kCols + c);
      }
    }
  }

 private:
  static constexpr Index kValues = 2 * Vec::kLanes, kCols = kTileVecs * Vec::kLanes;

  template <class T>
  static GPM_INLINE __m512i load(const T* p, Index available) {
    if (available >= kValues) return rounded(p);
    T edge[kValues] = {};
    std::memcpy(edge, p, available * sizeof(T));
    return rounded(edge);
  }

  static GPM_INLINE __m512i rounded(const Bf16* p) { return _mm512_loadu_si512(p); }
  static GPM_INLINE __m512i rounded(const float* p) {
    return (__m512i)_mm512_cvtne2ps_pbh(_mm512_loadu_ps(p + Vec::kLanes), _mm512_loadu_ps(p));
  }

  // Unpacking works within 128 bits, so each half's quarters are dealt out first.
  static GPM_INLINE void interleave(__m512i first, __m512i second, float* out) {
    const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    first = _mm512_permutexvar_epi64(order, first);
    second = _mm512_permutexvar_epi64(order, second);
    _mm512_storeu_si512(out, _mm512_unpacklo_epi16(first, second));
    _mm512_storeu_si512(out + Vec::kLanes, _mm512_unpackhi_epi16(first, second));
  }
};
