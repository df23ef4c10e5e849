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

Index panel_size(const Job& job, Index share) {
  return job.basis.transposed ? Columns::panel_size(job, share) : Rows::panel_size(job, share);
}

Index scratch_floats(const Panel& panel) {
  return panel.job->basis.transposed ? Columns::scratch_floats(panel) : Rows::scratch_floats(panel);
}

template <class T>
void run_panel_of(const Panel& panel, const Panel* next, float* scratch) {
  if constexpr (Slots::kDepth == 1 || std::is_same_v<T, Bf16>) {
    (panel.job->basis.transposed ? Columns::run<T> : Rows::run<T>)(panel, next, scratch);
  }
}

void run_panel(const Panel& panel, const Panel* next, float* scratch) {
  // Only a panel of the same kind is prefetched.
  const BasisShape& now = panel.job->basis;
  if (next && (next->job->basis.dtype != now.dtype || next->job->basis.transposed != now.transposed)) {
    next = nullptr;
  }
  switch (now.dtype) {
    case Dtype::f32: return run_panel_of<float>(panel, next, scratch);
    case Dtype::bf16: return run_panel_of<Bf16>(panel, next, scratch);
    case Dtype::f16: return run_panel_of<F16>(panel, next, scratch);
  }
}

#ifdef GPM_SLOTS_ARE_FP32
#include "moments.h"
constexpr auto run_moments = Moments::run;
#else
constexpr std::nullptr_t run_moments = nullptr;  // bases need fp32, which `other_dtypes` has
#endif

constexpr Kernels kernels(const char* name, const Kernels* other_dtypes = nullptr) {
  return {name, other_dtypes, packed_floats, pack, panel_size, scratch_floats, run_panel, run_moments};
}
