// The CPU kernels, on raw pointers. Callers prove that every pointer covers its extent.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gpm {

using Index = std::int64_t;

// The numbers of these two are shared with gpm_fast/_backends.
enum class Dtype { f32, bf16, f16 };
enum class Mode {
  remove,   // G <- G - (G M) Mt
  keep,     // G <- (G M) Mt, where M spans the complement
  restore,  // G <- G - (G M - A) Mt
  anchor,   // A <- G M
};

struct BasisShape {
  Index width;      // d
  Index rank;       // k, at least 1
  bool transposed;  // packed for matrices that hold each vector as a column
  Dtype dtype;      // of those matrices
};

// `count` vectors of length `basis.width`, in a matrix whose rows lie `stride` elements apart.
struct Job {
  BasisShape basis;
  const float* packed;
  void* data;
  Index count;
  Index stride;
  Mode mode;
  float* anchors;  // count x rank, row-major, divided by headroom(width); for restore and anchor
};

// A parameter group's numbers, as torch.optim.AdamW names them.
struct Hyperparameters {
  double lr, beta1, beta2, eps, weight_decay;
  bool maximize;
};

// A weight's restore, with a projection of its gradient and a step of an optimiser's rule before it.
// The matrices have the weight's dtype and layout. `packed` is in the form that fp32 matrices get.
struct UpdateJob : Job {
  const float* packed_bf16;  // if set, the form that bf16 matrices get, for all products but W M
  const void* gradient;
  void* exp_avg;
  void* exp_avg_sq;  // for the rule by rows, one float for each vector
  Hyperparameters group;
  double step;  // 1 at the first
  double grad_scale;
  std::optional<std::uint32_t> seed;  // with one, half precision is rounded stochastically
  float slack = 0;                    // for `damp`, in the anchors' unit
  bool restores = true;               // only the rule by rows can do without, and then does not decay
};

// Vectors [first, first + count) of one job: what one thread does at a time.
struct Panel {
  const Job* job;
  Index first;
  Index count;
};

// With X the rows, each times its factor, and with `normalize` then brought to length 1:
// energies = |row * factor|^2, coefficients = X probe, and sums += gain Xt (X probe).
struct GramJob {
  const void* rows;
  Dtype dtype;
  Index count, width, stride;
  const float* factors;  // a row whose factor is 0 is not read, and nothing is written for it
  bool normalize;
  const float* probe;  // width x columns; if null, the identity, and only the lower half of sums is right
  Index columns;
  float* energies;
  float* coefficients;  // count x columns, or null
  double* sums;         // width x columns, or null
  double gain;
};

struct Products;  // see products.h

// The fused step of one optimiser's rule. Its panels belong to an UpdateJob.
struct RuleKernel {
  const char* name;
  Index (*panel_size)(const Job&, Index share);
  Index (*scratch_floats)(const Panel&, const Products& bf16);
  void (*run_panel)(const Panel&, const Panel* next, const Products& bf16, float* scratch);
};

// One instruction set's build of the kernels.
struct Kernels {
  const char* name;
  const Kernels* other_dtypes;  // if set, this build takes only bf16
  Index (*packed_floats)(const BasisShape&);
  void (*pack)(const BasisShape&, const float* row_major_basis, float* packed);
  void (*unpack)(const BasisShape&, const float* packed, float* row_major_basis);
  Index (*panel_size)(const Job&, Index share);  // about `share` vectors at most
  Index (*scratch_floats)(const Panel&);
  // `next` is to be prefetched. It is null, or has the panel's dtype and orientation.
  void (*run_panel)(const Panel&, const Panel* next, float* scratch);
  void (*run_gram)(const GramJob&, const Index* kept_rows, Index count, float* scratch);
  const Products* products;
  const RuleKernel* rules;  // the last one has no name

  const Kernels& serving(Dtype dtype) const {
    return other_dtypes && dtype != Dtype::bf16 ? *other_dtypes : *this;
  }
};

// The builds that this processor can run, fastest first.
const std::vector<const Kernels*>& supported_kernels();

// Throws std::invalid_argument for a name that is not among them.
const Kernels& kernels_named(const std::string& name);

// Null if there is no kernel for the rule.
const RuleKernel* rule_named(const Kernels& kernels, const std::string& name);

// All jobs in one parallel region. The result's bits do not depend on `threads`.
void run(const Kernels& kernels, const std::vector<Job>& jobs, int threads);
void run_update(const Kernels& kernels, const RuleKernel& rule, const std::vector<UpdateJob>& jobs, int threads);

void add_gram(const Kernels& kernels, const GramJob& job, int threads);

}  // namespace gpm
