// The CUDA kernels, on raw pointers. Callers prove that every pointer covers its extent.
#pragma once

#include <cstdint>
#include <vector>

namespace gpm::cuda {

// The numbers of these two are shared with gpm_fast/_backends.
enum class Dtype { f32, bf16, f16 };
enum class Mode : std::uint8_t {
  remove,   // G <- G - (G M) Mt
  keep,     // G <- (G M) Mt, where M spans the complement
  restore,  // G <- G - (G M - A) Mt
  anchor,   // A <- G M
};

// `count` vectors of length `width`, in a matrix whose rows lie `stride` elements apart.
struct Layer {
  void* data;
  const void* packed;  // see gpm_fast/_backends/cuda/launcher.py
  float* anchors;      // count x rank, row-major, divided by `gain`
  std::int64_t stride;
  int count;
  int width;
  float gain;  // what the first product's basis was divided by
  std::uint8_t rank;
  Mode mode;
  bool aligned;  // every row of the matrix starts and ends on a 16-byte boundary
};

// Layers with equal configurations share a launch.
struct Config {
  Dtype dtype;
  bool transposed;  // the matrix holds each vector as a column
  int padded_rank;
  int panel;     // vectors that go through the sweeps together
  int warps;     // of one block, that share a panel
  int slots;     // chunks of the panel that each warp keeps on chip
  int cluster;   // blocks that share a panel, for the clusters' kernel; this and `warps` are powers of two
  int clusters;  // in that kernel's launch
};

// With X the rows, each times its factor: energies = |row of X|^2, coefficients = X probe, and
// sums += gain Xt W (X probe), where W is 1 / energies if `normalize`, and 1 otherwise.
struct GramJob {
  const void* rows;
  Dtype dtype;
  int count, width;
  std::int64_t stride;
  const float* factors;  // a row whose factor is 0 counts as zeros
  bool normalize;
  const float* probe;  // width x columns; if null, the identity, and only the lower half of sums is right
  int columns;
  float* energies;
  float* coefficients;  // count x columns, if there is a probe
  double* sums;         // width x columns, or null
  const double* gain;
};

// These throw std::runtime_error if CUDA reports an error.
int shared_memory_limit(int device);
void run(const Config& config, const std::vector<Layer>& layers, int device, void* stream);
int resident_clusters(const Config& config, int device);  // how many can run at once
void run_clusters(const Config& config, const std::vector<Layer>& layers, int device, void* stream);
void add_gram(const GramJob& job, int device, void* stream);

}  // namespace gpm::cuda
