// One build's two products, a block at a time. The whole step calls them through this table, so that
// it can mix the bf16 build's with its own. The two builds lay their coefficients out alike.
#pragma once

#include "lookahead.h"

namespace gpm {

// Entries [begin, end) of `count` vectors. `data` points at entry `begin` of the first vector.
struct Block {
  void* data;
  Dtype dtype;
  Index stride, count, begin, end;
};

struct Products {
  Index values_per_slot;
  Index (*block_depth)(const BasisShape&);
  Index (*stage_floats)(const BasisShape&, Index count);
  // coefficients += G M / headroom, for one of the blocks into which `block_depth` cuts the vectors.
  void (*sum)(const BasisShape&, const float* packed, const Block&, float* coefficients, float* stage, Lookahead&);
  // Turns finished coefficients into the form that `subtract` reads.
  void (*narrow)(const BasisShape&, Index count, float* coefficients);
  // G -= headroom coefficients Mt for an fp32 block, which counts as zeros if `overwrite`.
  void (*subtract)(const BasisShape&, const float* packed, const Block&, const float* coefficients, bool overwrite,
                   Lookahead&);
};

}  // namespace gpm
