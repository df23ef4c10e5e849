// The vector of both AVX-512 builds: 6 x 4 vectors of 16 floats take 24 of the 32 registers.

constexpr int kTileRows = 6, kTileVecs = 4;

struct Vec {
  static constexpr Index kLanes = 16;
  __m512 v;

  static GPM_INLINE Vec broadcast(float x) { return {_mm512_set1_ps(x)}; }
  static GPM_INLINE Vec broadcast_quad(const float* p) {
    return {_mm512_broadcast_f32x4(_mm_loadu_ps(p))};
  }
  static GPM_INLINE Vec add(Vec a, Vec b) { return {_mm512_add_ps(a.v, b.v)}; }
  static GPM_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
  static GPM_INLINE Vec sqrt(Vec a) { return {_mm512_sqrt_ps(a.v)}; }

  static GPM_INLINE Vec load(const float* p) { return {_mm512_loadu_ps(p)}; }
  static GPM_INLINE Vec load(const F16* p) { return {_mm512_cvtph_ps(load_halves(p))}; }
  static GPM_INLINE Vec load(const Bf16* p) {
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(p)), 16))};
  }

  GPM_INLINE void store(float* p) const { _mm512_storeu_ps(p, v); }
  GPM_INLINE void store(F16* p) const {
    store_halves(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
  }
  GPM_INLINE void store(Bf16* p) const {
    const __m512i bits = _mm512_castps_si512(v);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    // A NaN is not rounded: the carry could turn it into zero.
    const __m512i rounded = _mm512_mask_add_epi32(bits, _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), bits,
                                                  _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
    store_halves(p, _mm512_cvtepi32_epi16(_mm512_srli_epi32(rounded, 16)));
  }

  // out[i] += the sum of the i-th group of four lanes, counted through all of `row`.
  static GPM_INLINE void add_quad_sums(const Vec (&row)[kTileVecs], float* out) {
    const __m512 sums = add_pairs(add_pairs(row[0].v, row[1].v), add_pairs(row[2].v, row[3].v));
    _mm512_storeu_ps(out, _mm512_add_ps(_mm512_loadu_ps(out), sums));
  }

 private:
  static GPM_INLINE __m256i load_halves(const void* p) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(p));
  }
  static GPM_INLINE void store_halves(void* p, __m256i x) {
    _mm256_storeu_si256(static_cast<__m256i*>(p), x);
  }
  static GPM_INLINE __m512 add_pairs(__m512 a, __m512 b) {
    const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = _mm512_setr_epi32(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    return _mm512_add_ps(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b));
  }
};
