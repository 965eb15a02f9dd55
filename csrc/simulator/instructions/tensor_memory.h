// Checked access to a block's tensor memory.
#pragma once

#include "instructions/cta_group.h"

namespace simulator {

struct TensorAddress {
  int lane;
  int column;

  explicit TensorAddress(uint32_t bits) : lane(bits >> 16), column(bits & 0xffff) {}
};

// Checks an access to `columns` columns of some lanes of one quarter of the tensor memory. Returns
// the quarter's first lane in the first column; the next column is kTensorLanes further on.
float* locate_tensor(Block& block, int quarter, LaneMask lanes, int column, int columns,
                     const Access& access);

}  // namespace simulator
