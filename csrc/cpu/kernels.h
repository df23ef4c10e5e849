// The kernels' entry points. Each isa_*.cpp defines `Vec`, `kTileRows`, `kTileVecs` and `Slots`,
// then includes this inside its own namespace: the loops are written once and built for each set.

// In the order in which they build on each other.
#include "tile.h"
#include "coefficients.h"
#include "update.h"
#include "rows.h"
#include "columns.h"

Index packed_floats(const BasisShape& shape) {
  return shape.transposed ? Columns::packed_floats(shape) : Rows::packed_floats(shape);
}

void pack(const BasisShape& shape, const float* basis, float* packed) {
  (shape.transposed ? Columns::pack : Rows::pack)(shape, basis, packed);
}

void unpack(const BasisShape& shape, const float* packed, float* basis) {
  const auto entry = shape.transposed ? Columns::entry : Rows::entry;
  for (Index i = 0; i < shape.width; ++i) {
    for (Index j = 0; j < shape.rank; ++j) *basis++ = entry(shape, packed, i, j);
  }
}

Index panel_size(const Job& job, Index share) {
  return job.basis.transposed ? Columns::panel_size(job, share) : Rows::panel_size(job, share);
}

Index block_depth(const BasisShape& shape) {
  return shape.transposed ? Columns::block_depth(shape) : Rows::block_depth(shape);
}

Index stage_floats(const BasisShape& shape, Index count) {
  return shape.transposed ? Columns::stage_floats(shape, count) : Rows::stage_floats(shape, count);
}

Index coefficient_floats(const BasisShape& shape, Index count) {
  return shape.transposed ? Columns::coefficient_floats(shape, count) : Rows::coefficient_floats(shape, count);
}

Index scratch_floats(const Panel& panel) {
  const BasisShape& s = panel.job->basis;
  return stage_floats(s, panel.count) +
         Coefficients::scratch_floats(coefficient_floats(s, panel.count), ceil_div(s.width, block_depth(s)));
}

template <class T>
void run_panel_of(const Panel& panel, const Panel* next, float* scratch) {
  if constexpr (Slots::kDepth == 1 || std::is_same_v<T, Bf16>) {
    (panel.job->basis.transposed ? Columns::run<T> : Rows::run<T>)(panel, next, scratch);
  }
}

void run_panel(const Panel& panel, const Panel* next, float* scratch) {
  switch (panel.job->basis.dtype) {
    case Dtype::f32: return run_panel_of<float>(panel, next, scratch);
    case Dtype::bf16: return run_panel_of<Bf16>(panel, next, scratch);
    case Dtype::f16: return run_panel_of<F16>(panel, next, scratch);
  }
}

template <class T>
void sum_block_of(const BasisShape& s, const float* packed, const Block& block, float* coefficients, float* stage,
                  Lookahead& lookahead) {
  if constexpr (Slots::kDepth == 1 || !std::is_same_v<T, F16>) {
    (s.transposed ? Columns::first_product<T> : Rows::first_product<T>)(s, packed, block, coefficients, stage, lookahead);
  }
}

void sum_block(const BasisShape& s, const float* packed, const Block& block, float* coefficients, float* stage,
               Lookahead& lookahead) {
  const auto sum = block.dtype == Dtype::f32    ? sum_block_of<float>
                   : block.dtype == Dtype::bf16 ? sum_block_of<Bf16>
                                                : sum_block_of<F16>;
  sum(s, packed, block, coefficients, stage, lookahead);
}

void narrow(const BasisShape& shape, Index count, float* coefficients) {
  (shape.transposed ? Columns::narrow : Rows::narrow)(shape, count, coefficients);
}

void subtract_block(const BasisShape& s, const float* packed, const Block& block, const float* coefficients,
                    bool overwrite, Lookahead& lookahead) {
  const Update update{-headroom(s.width), overwrite};
  if (!s.transposed) return Rows::second_product<float>(s, packed, block, coefficients, update, lookahead);
  Columns::second_product<float>(s, packed, block, coefficients, update, lookahead, block.end - block.begin);
}

constexpr Products kProducts{Slots::kDepth, block_depth, stage_floats, sum_block, narrow, subtract_block};

#ifdef GPM_SLOTS_ARE_FP32
#include "gram.h"
#include "rounding.h"
#include "step_panel.h"
#include "adamw_rule.h"
#include "adamw.h"
#include "row_adamw_rule.h"
#include "row_adamw.h"

constexpr RuleKernel kRules[] = {rule_kernel<AdamWPanel>("adamw"), rule_kernel<RowAdamWPanel>("row_adamw"), {}};

constexpr Kernels kernels(const char* name) {
  return {name, nullptr, packed_floats, pack, unpack, panel_size, scratch_floats, run_panel, Gram::run, &kProducts, kRules};
}
#else
// Bases and the whole step need fp32 sums of fp32 values, which `other_dtypes` has.
constexpr Kernels kernels(const char* name, const Kernels* other_dtypes) {
  return {name, other_dtypes, packed_floats, pack, unpack, panel_size, scratch_floats, run_panel, nullptr, &kProducts, nullptr};
}
#endif
