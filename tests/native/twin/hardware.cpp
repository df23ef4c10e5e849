// The instructions, and the runtime that launches a kernel. Built without sanitizers for speed: it
// touches the kernel's memory only through memcpy and memset, which AddressSanitizer intercepts.
#include "hardware.h"

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "cuda_runtime.h"
#include "fragments.h"

// What tests may set and read.
#pragma GCC visibility push(default)
extern "C" {
int twin_shared_limit = 101376;
int twin_launch_error = 0, twin_processors = 16;
long twin_launches = 0, twin_bytes_copied = 0, twin_bytes_loaded = 0, twin_last_threads = 0;
void* twin_last_stream = nullptr;
}
#pragma GCC visibility pop

namespace twin {

namespace {

void* (*volatile checked_copy)(void*, const void*, std::size_t) = std::memcpy;
void* (*volatile checked_fill)(void*, int, std::size_t) = std::memset;

struct Copy {
  void* to;
  const void* from;  // null for zeros
  long group;
};

struct Copies {
  std::deque<Copy> pending;
  long committed = 0;
};

struct Barrier {
  int parity = 0;  // of the phase that is under way
  int bytes = 0;   // still to come; below 0 if they came before they were expected
  bool is_expecting = false;
};

int first_block, block_threads;  // of the running cluster
std::vector<char*> shared;       // for each of its blocks
std::map<const void*, Barrier> barriers;
std::vector<Copies> copies;
std::map<const void*, int> allowed_shared, allows_large_clusters;
std::mutex one_launch_at_a_time;

// Only one warp is ever between its lanes' arrivals. Lanes collect their results before that warp's
// next instruction has all its operands, so operands and results are kept apart.
Word operands[32][10], results[32][4];

int lane() { return running_thread % 32; }

Word half_of(const Word* words, int value) { return words[value / 2] >> 16 * (value % 2) & 0xffff; }

void check_aligned(const void* address) {
  if (reinterpret_cast<std::uintptr_t>(address) % 16) fail("a 16-byte access is misaligned");
}

template <class To, class From>
To bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <bool Transpose>
void deal_matrices() {
  for (int to = 0; to < 32; ++to) {
    for (int value = 0; value < 8; ++value) {
      const auto [source, col] = loaded_from(Transpose, to, value);
      Word& result = results[to][value / 2];
      result = value % 2 ? result | half_of(operands[source], col) << 16 : half_of(operands[source], col);
    }
  }
}

// Tensor cores multiply exactly and truncate the sum.
float toward_zero(double x) {
  const float nearest = static_cast<float>(x);
  const bool went_out = std::isfinite(nearest) && std::fabs(nearest) > std::fabs(x);
  return bits_as<float>(bits_as<Word>(nearest) - went_out);
}

template <Operand Kind>
void multiply() {
  constexpr int kPerWord = Kind == Operand::tf32 ? 1 : 2, kDepth = 8 * kPerWord;
  const auto read = [](const Word* words, int value) {
    return widen(Kind, kPerWord == 1 ? words[value] : half_of(words, value));
  };
  double a[16][kDepth], b[kDepth][8], products[16][8] = {};
  for (int from = 0; from < 32; ++from) {
    for (int value = 0; value < 4 * kPerWord; ++value) {
      const auto [row, col] = a_place(kPerWord, from, value);
      a[row][col] = read(operands[from], value);
    }
    for (int value = 0; value < 2 * kPerWord; ++value) {
      const auto [row, col] = b_place(kPerWord, from, value);
      b[row][col] = read(operands[from] + 4, value);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < kDepth; ++k) {
      for (int col = 0; col < 8; ++col) products[row][col] += a[row][k] * b[k][col];
    }
  }
  for (int to = 0; to < 32; ++to) {
    for (int value = 0; value < 4; ++value) {
      const auto [row, col] = c_place(to, value);
      results[to][value] = bits_as<Word>(toward_zero(products[row][col] + bits_as<float>(operands[to][6 + value])));
    }
  }
}

void publish() {
  for (int from = 0; from < 32; ++from) results[from][0] = operands[from][0];
}

Barrier& barrier_at(const void* address) {
  if (!barriers.count(address)) fail("a barrier is used before it is ready");
  return barriers[address];
}

void count_bytes(Barrier& barrier, int bytes) {
  barrier.bytes += bytes;
  if (barrier.is_expecting && !barrier.bytes) barrier = {1 - barrier.parity};
}

}  // namespace

int thread_index() { return running_thread % block_threads; }
int block_index() { return first_block + running_thread / block_threads; }
void* shared_memory() { return shared[running_thread / block_threads]; }

void init_barrier(void* barrier) { barriers[barrier] = {}; }

void expect_bytes(void* address, int bytes) {
  Barrier& barrier = barrier_at(address);
  if (barrier.is_expecting) fail("a barrier's phase has two arrivals");
  barrier.is_expecting = true;
  count_bytes(barrier, bytes);
}

void await_barrier(void* barrier, int parity) { await_word(&barrier_at(barrier).parity, 1 - parity); }

void send_async(int block, void* to, const void* from, void* barrier) {
  const auto there = [&](void* own) {
    return shared.at(block) + (static_cast<char*>(own) - static_cast<char*>(shared_memory()));
  };
  check_aligned(to);
  checked_copy(there(to), from, 16);
  count_bytes(barrier_at(there(barrier)), -16);
}

void copy_async(void* to, const void* from, bool inside) {
  check_aligned(to);
  check_aligned(from);
  checked_fill(to, 0xff, 16);
  Copies& own = copies[running_thread];
  own.pending.push_back({to, inside ? from : nullptr, own.committed});
  twin_bytes_copied += inside ? 16 : 0;
}

void commit_copies() { ++copies[running_thread].committed; }

void wait_copies(std::size_t pending) {
  Copies& own = copies[running_thread];
  for (; !own.pending.empty() && own.pending.front().group + long(pending) < own.committed; own.pending.pop_front()) {
    const Copy copy = own.pending.front();
    copy.from ? checked_copy(copy.to, copy.from, 16) : checked_fill(copy.to, 0, 16);
  }
}

void load_constant(const void* from, Word* out) {
  check_aligned(from);
  checked_copy(out, from, 16);
  twin_bytes_loaded += 16;
}

// A lane reads its row as it arrives, so it cannot rely on what later lanes have yet to write.
void load_matrices(bool transpose, const void* row, Word* out) {
  check_aligned(row);
  checked_copy(operands[lane()], row, 16);
  meet_warp("ldmatrix", transpose ? deal_matrices<true> : deal_matrices<false>);
  __builtin_memcpy(out, results[lane()], 16);
}

// The matrix is held as ldmatrix delivers it, and ends as ldmatrix.trans would.
Word transpose_matrix(Word pair) {
  for (int value = 0; value < 2; ++value) {
    const auto [row, col] = loaded_from(false, lane(), value);
    const std::uint16_t half = half_of(&pair, value);
    __builtin_memcpy(reinterpret_cast<char*>(operands[row]) + 2 * col, &half, 2);
  }
  meet_warp("movmatrix", deal_matrices<true>);
  return results[lane()][0];
}

float shuffle_xor(float x, int lanes) {
  operands[lane()][0] = bits_as<Word>(x);
  meet_warp("shfl", publish);
  return bits_as<float>(results[lane() ^ lanes][0]);
}

void mma(Operand operand, float* sums, const Word* a, Word b0, Word b1) {
  Word* own = operands[lane()];
  __builtin_memcpy(own, a, 16);
  own[4] = b0, own[5] = b1;
  __builtin_memcpy(own + 6, sums, 16);
  meet_warp("mma", operand == Operand::tf32   ? multiply<Operand::tf32>
                   : operand == Operand::bf16 ? multiply<Operand::bf16>
                                              : multiply<Operand::f16>);
  __builtin_memcpy(sums, results[lane()], 16);
}

std::uint16_t round_to(Operand operand, float x) {
  if (std::isnan(x)) return 0x7fff;
  if (operand == Operand::f16) return bits_as<std::uint16_t>(static_cast<_Float16>(x));
  const Word bits = bits_as<Word>(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float widen(Operand operand, Word bits) {
  if (operand == Operand::f16) return bits_as<_Float16>(static_cast<std::uint16_t>(bits));
  return bits_as<float>(operand == Operand::tf32 ? bits & 0xffffe000 : bits << 16);
}

cudaError_t launch(const void* kernel, int blocks, int cluster, int threads, std::size_t shared_bytes, void* stream,
                   const std::function<void()>& body) {
  const std::lock_guard<std::mutex> lock(one_launch_at_a_time);
  if (twin_launch_error) return twin_launch_error;
  const int allowed = allowed_shared.count(kernel) ? allowed_shared[kernel] : 48 << 10;
  if (blocks < 1 || shared_bytes > std::size_t(allowed)) return cudaErrorInvalidValue;
  if (blocks % cluster || cluster > (allows_large_clusters[kernel] ? 16 : 8)) return cudaErrorInvalidValue;
  ++twin_launches;
  twin_last_stream = stream;
  twin_last_threads = block_threads = threads;
  copies.resize(cluster * threads);
  shared.resize(cluster);
  for (char*& own : shared) own = static_cast<char*>(std::aligned_alloc(16, shared_bytes));
  for (first_block = 0; first_block < blocks; first_block += cluster) {
    for (char* own : shared) checked_fill(own, 0xff, shared_bytes);
    barriers.clear();
    run_cluster(cluster, threads, first_block / cluster % 2, body);
    for (const Copies& own : copies) {
      if (!own.pending.empty()) fail("a thread ended with copies under way");
    }
  }
  for (char* own : shared) std::free(own);
  return cudaSuccess;
}

}  // namespace twin

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = twin_shared_limit;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  const std::lock_guard<std::mutex> lock(twin::one_launch_at_a_time);
  if (value > twin_shared_limit) return cudaErrorInvalidValue;
  const bool is_size = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize;
  (is_size ? twin::allowed_shared : twin::allows_large_clusters)[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void*, const cudaLaunchConfig_t* config) {
  *clusters = twin_processors / config->attrs->val.clusterDim.x;
  return cudaSuccess;
}
