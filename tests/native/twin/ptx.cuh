// The twin of csrc/cuda/ptx.cuh. It takes that file's place, and the rest of the kernel is unchanged.
#pragma once

#include <cmath>
#include <cstring>

#include "cuda_runtime.h"
#include "hardware.h"
#include "types.cuh"

#define GPM_BY_VALUE(Type) const Type&

namespace gpm::cuda {

constexpr twin::Operand operand(float) { return twin::Operand::tf32; }
constexpr twin::Operand operand(Bf16) { return twin::Operand::bf16; }
constexpr twin::Operand operand(F16) { return twin::Operand::f16; }

inline int warp_index() { return twin::thread_index() / 32; }
inline void sync_cluster() { twin::meet_cluster(); }
inline void sync_block() { twin::meet_block(); }
inline void sync_warp() { twin::meet_warp("bar.warp"); }
inline int log2_of(int power) { return __builtin_ctz(power); }
inline float divide(float a, float b) { return a / b; }
inline float as_float(Word bits) { return __builtin_bit_cast(float, bits); }
inline Word as_word(float x) { return __builtin_bit_cast(Word, x); }
inline Unit* shared_memory() { return static_cast<Unit*>(twin::shared_memory()); }
inline void store_streaming(void* global, Unit u) { *static_cast<Unit*>(global) = u; }
inline void prefetch_line(const void*) {}

template <class T>
T opaque(T value) {
  return value;
}

using twin::await_barrier, twin::expect_bytes, twin::init_barrier, twin::send_async;
using twin::block_index, twin::thread_index;
using twin::commit_copies, twin::copy_async, twin::shuffle_xor, twin::transpose_matrix;

inline Unit load_constant(const Unit* global) {
  Unit u;
  twin::load_constant(global, u.w);
  return u;
}

inline Unit load_streaming(const void* global) { return load_constant(static_cast<const Unit*>(global)); }

template <int Pending>
void wait_copies() {
  twin::wait_copies(Pending);
}

template <bool Transpose>
Unit load_matrices(const Unit* row) {
  Unit u;
  twin::load_matrices(Transpose, row, u.w);
  return u;
}

template <class T>
void mma(T, float (&sums)[4], const Unit& a, Word b0, Word b1) {
  twin::mma(operand(T{}), sums, a.w, b0, b1);
}

template <class T>
Word round_pair(T, float low, float high) {
  return twin::round_to(operand(T{}), low) | Word{twin::round_to(operand(T{}), high)} << 16;
}

template <class T>
float widen(T x) {
  return twin::widen(operand(x), x.bits);
}

}  // namespace gpm::cuda
