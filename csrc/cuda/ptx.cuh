// Everything that the kernel asks of the hardware. The tests replace this one file by a twin that
// runs on the host (tests/native/twin).
#pragma once

#include <cuda_runtime.h>

#include "types.cuh"

// A parameter that threads index where it lies, instead of each copying it.
#define GPM_BY_VALUE(Type) const __grid_constant__ Type

namespace gpm::cuda {

GPM_DEVICE int thread_index() { return threadIdx.x; }
// The shuffle tells ptxas that a warp's lanes agree, so that what follows from it takes none of their registers.
GPM_DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
GPM_DEVICE int block_index() { return blockIdx.x; }
GPM_DEVICE void sync_block() { __syncthreads(); }
GPM_DEVICE void sync_warp() { __syncwarp(); }
GPM_DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
GPM_DEVICE int log2_of(int power) { return 31 - __clz(power); }
GPM_DEVICE float divide(float a, float b) { return __fdividef(a, b); }  // to 2 ulp
GPM_DEVICE float as_float(Word bits) { return __uint_as_float(bits); }
GPM_DEVICE Word as_word(float x) { return __float_as_uint(x); }

GPM_DEVICE Unit* shared_memory() {
  extern __shared__ Unit units[];
  return units;
}

GPM_DEVICE Word shared_address(const void* p) { return static_cast<Word>(__cvta_generic_to_shared(p)); }

// Hides how an address was made, or the compiler folds each later offset into it, and keeps them all.
template <class T>
GPM_DEVICE T* opaque(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// What follows from this value is worked out anew at each use, and holds no registers in between.
GPM_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Writes zeros, and reads nothing, unless `inside`.
GPM_DEVICE void copy_async(Unit* shared, const void* global, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(inside ? 16 : 0)
               : "memory");
}

GPM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
GPM_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// For data that no thread writes during the launch. Volatile, so that it stays ahead of its use.
GPM_DEVICE Unit load_constant(const Unit* global) {
  Unit u;
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(u.w[0]), "=r"(u.w[1]), "=r"(u.w[2]), "=r"(u.w[3])
               : "l"(__cvta_generic_to_global(global)));
  return u;
}

// For data that is read once, and so need not stay in L1.
GPM_DEVICE Unit load_streaming(const void* global) {
  Unit u;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(u.w[0]), "=r"(u.w[1]), "=r"(u.w[2]), "=r"(u.w[3])
               : "l"(__cvta_generic_to_global(global)));
  return u;
}

// Starts 128 bytes on their way to L2.
GPM_DEVICE void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];\nprefetch.global.L2 [%0+64];" ::"l"(__cvta_generic_to_global(global)));
}

// The result is not read again, so it should leave the L2 before the panels that will be.
GPM_DEVICE void store_streaming(void* global, Unit u) {
  __stcs(static_cast<uint4*>(global), make_uint4(u.w[0], u.w[1], u.w[2], u.w[3]));
}

// Four 8 x 8 matrices of 16-bit values. Lane 8 i + r names row r of matrix i.
template <bool Transpose>
GPM_DEVICE Unit load_matrices(const Unit* row) {
  Unit u;
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(u.w[0]), "=r"(u.w[1]), "=r"(u.w[2]), "=r"(u.w[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(u.w[0]), "=r"(u.w[1]), "=r"(u.w[2]), "=r"(u.w[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return u;
}

GPM_DEVICE Word transpose_matrix(Word pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// sums (16 x 8) += a (16 x 32 bytes) b (32 bytes x 8). For float, the operands are read as TF32.
#define GPM_MMA(T, SHAPE, OPERAND)                                                         \
  GPM_DEVICE void mma(T, float (&sums)[4], const Unit& a, Word b0, Word b1) {              \
    asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." OPERAND "." OPERAND ".f32 "     \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])              \
                 : "r"(a.w[0]), "r"(a.w[1]), "r"(a.w[2]), "r"(a.w[3]), "r"(b0), "r"(b1)); \
  }
GPM_MMA(float, "m16n8k8", "tf32")
GPM_MMA(Bf16, "m16n8k16", "bf16")
GPM_MMA(F16, "m16n8k16", "f16")
#undef GPM_MMA

GPM_DEVICE Word round_pair(Bf16, float low, float high) {
  Word pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

GPM_DEVICE Word round_pair(F16, float low, float high) {
  Word pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

GPM_DEVICE float widen(Bf16 x) { return as_float(Word{x.bits} << 16); }

GPM_DEVICE float widen(F16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// The rest needs sm_90.

GPM_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// A phase of the barrier ends when `expect_bytes` has been called once, and those bytes have come.
GPM_DEVICE void init_barrier(Barrier* barrier) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1;\nfence.mbarrier_init.release.cluster;" ::"r"(shared_address(barrier))
               : "memory");
}

GPM_DEVICE void expect_bytes(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// The whole warp waits for the end of an even (0) or odd (1) phase.
GPM_DEVICE void await_barrier(Barrier* barrier, int parity) {
  asm volatile("{\n.reg .pred over;\nagain:\nmbarrier.try_wait.parity.acquire.cluster.shared.b64 over, [%0], %1;\n"
               "@!over bra again;\n}" ::"r"(shared_address(barrier)), "r"(parity)
               : "memory");
  __syncwarp();
}

// Writes to the shared memory of a block of this cluster. Both pointers name places in the caller's own.
GPM_DEVICE void send_async(int block, void* shared, const float (&x)[4], Barrier* barrier) {
  asm volatile("{\n.reg .b32 to, barrier;\nmapa.shared::cluster.u32 to, %1, %0;\n"
               "mapa.shared::cluster.u32 barrier, %2, %0;\n"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier];\n}"
               ::"r"(block), "r"(shared_address(shared)), "r"(shared_address(barrier)),
               "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
               : "memory");
}

}  // namespace gpm::cuda
