// The AVX-512 intrinsics that the kernels use, lane by lane, so that any processor can test their logic.
// None is inlined, which keeps the build short.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define VECTOR(T, lanes) T __attribute__((vector_size(sizeof(T) * lanes)))
using __m128 = VECTOR(float, 4);
using __m256 = VECTOR(float, 8);
using __m512 = VECTOR(float, 16);
using __m256i = VECTOR(std::uint16_t, 16);
using __m512i = VECTOR(std::uint32_t, 16);
using __m512bh = VECTOR(std::uint16_t, 32);
constexpr int _MM_FROUND_TO_NEAREST_INT = 0, _MM_FROUND_NO_EXC = 8, _CMP_ORD_Q = 7;

#if defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif

template <class To, class From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// The bf16 instructions read and write subnormal numbers as zeros.
inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }
inline float from_bf16(std::uint32_t bits) { return flushed(bits_as<float>(bits << 16)); }
inline std::uint16_t to_bf16(float x) {
  const auto bits = bits_as<std::uint32_t>(flushed(x));
  return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define INTRINSIC inline __attribute__((noinline)) auto
#define LANES(Result, value)                                                \
  {                                                                         \
    Result out;                                                             \
    for (unsigned i = 0; i < sizeof out / sizeof out[0]; ++i) out[i] = value; \
    return out;                                                             \
  }
#define LOAD(Result)                  \
  {                                   \
    Result out;                       \
    std::memcpy(&out, p, sizeof out); \
    return out;                       \
  }

INTRINSIC _mm_loadu_ps(const void* p) LOAD(__m128)
INTRINSIC _mm256_loadu_si256(const void* p) LOAD(__m256i)
INTRINSIC _mm512_loadu_ps(const void* p) LOAD(__m512)
INTRINSIC _mm512_loadu_si512(const void* p) LOAD(__m512i)
INTRINSIC _mm256_storeu_si256(void* p, __m256i a) { std::memcpy(p, &a, sizeof a); }
INTRINSIC _mm512_storeu_ps(void* p, __m512 a) { std::memcpy(p, &a, sizeof a); }
INTRINSIC _mm512_storeu_si512(void* p, __m512i a) { std::memcpy(p, &a, sizeof a); }

#define _mm_setr_ps(...) (__m128{__VA_ARGS__})
#define _mm512_setr_epi32(...) (__m512i{__VA_ARGS__})
using Quads = VECTOR(std::uint64_t, 8);
#define _mm512_setr_epi64(...) ((__m512i)Quads{__VA_ARGS__})
#define _mm512_setzero_si512() (__m512i{})
#define _mm512_castsi512_ps(a) ((__m512)(a))
#define _mm512_castps_si512(a) ((__m512i)(a))
#define _mm256_cvtss_f32(a) ((a)[0])
INTRINSIC _mm512_set1_ps(float x) LANES(__m512, x)
INTRINSIC _mm512_set1_epi32(std::uint32_t x) LANES(__m512i, x)
INTRINSIC _mm512_broadcast_f32x4(__m128 a) LANES(__m512, a[i % 4])
INTRINSIC _mm512_zextps128_ps512(__m128 a) LANES(__m512, i < 4 ? a[i] : 0)

INTRINSIC _mm512_add_ps(__m512 a, __m512 b) { return a + b; }
INTRINSIC _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) LANES(__m512, double{a[i]} * b[i] + c[i])
INTRINSIC _mm512_sqrt_ps(__m512 a) LANES(__m512, std::sqrt(a[i]))
INTRINSIC _mm512_add_epi32(__m512i a, __m512i b) { return a + b; }
INTRINSIC _mm512_and_si512(__m512i a, __m512i b) { return a & b; }
INTRINSIC _mm512_slli_epi32(__m512i a, int count) { return a << count; }
INTRINSIC _mm512_srli_epi32(__m512i a, int count) { return a >> count; }
INTRINSIC _mm512_cmp_ps_mask(__m512 a, __m512 b, int) LANES(__m512i, !std::isunordered(a[i], b[i]))
INTRINSIC _mm512_mask_add_epi32(__m512i old, __m512i mask, __m512i a, __m512i b)
    LANES(__m512i, mask[i] ? a[i] + b[i] : old[i])
INTRINSIC _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b)
    LANES(__m512, flushed(flushed(flushed(sum[i]) + from_bf16(a[2 * i + 1]) * from_bf16(b[2 * i + 1])) +
                          from_bf16(a[2 * i]) * from_bf16(b[2 * i])))

INTRINSIC _mm512_cvtepu16_epi32(__m256i a) LANES(__m512i, a[i])
INTRINSIC _mm512_cvtepi32_epi16(__m512i a) LANES(__m256i, a[i])
INTRINSIC _mm512_cvtph_ps(__m256i a) LANES(__m512, bits_as<Half>(a[i]))
INTRINSIC _mm512_cvtps_ph(__m512 a, int) LANES(__m256i, bits_as<std::uint16_t>(static_cast<Half>(a[i])))
INTRINSIC _mm512_cvtneps_pbh(__m512 a) LANES(__m256i, to_bf16(a[i]))
INTRINSIC _mm512_cvtne2ps_pbh(__m512 high, __m512 low) LANES(__m512bh, to_bf16(i < 16 ? low[i] : high[i - 16]))

INTRINSIC _mm512_permutex2var_ps(__m512 a, __m512i from, __m512 b) LANES(__m512, (from[i] & 16 ? b : a)[from[i] & 15])
INTRINSIC _mm512_permutexvar_epi64(__m512i from, __m512i a) LANES(__m512i, a[(from[i & ~1] & 7) * 2 + i % 2])

// Takes turns between four 16-bit values of a and of b, from `first` on in each 128 bits.
INTRINSIC unpack_epi16(__m512bh a, __m512bh b, int first) LANES(__m512bh, (i % 2 ? b : a)[i / 8 * 8 + first + i % 8 / 2])
#define _mm512_unpacklo_epi16(a, b) ((__m512i)unpack_epi16((__m512bh)a, (__m512bh)b, 0))
#define _mm512_unpackhi_epi16(a, b) ((__m512i)unpack_epi16((__m512bh)a, (__m512bh)b, 4))
