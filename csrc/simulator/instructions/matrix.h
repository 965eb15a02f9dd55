// What the MMA instructions share: operands in shared memory, register fragments, and the product.
#pragma once

#include "instructions/tensor_map.h"

namespace simulator {

inline constexpr int kDepth = 16;  // K of every MMA of 16-bit operands.

// An operand, M x K or N x K, with a row of floats for each k.
class Panel {
 public:
  static constexpr int kWidest = 256;

  float& at(int mn, int k) { return values_[k][mn]; }
  const float& at(int mn, int k) const { return values_[k][mn]; }
  void negate(int width);

 private:
  alignas(64) float values_[kDepth][kWidest];
};

// A matrix descriptor. As far as they are modelled, wgmma's and tcgen05's differ only in version.
struct SharedMatrix {
  SharedMatrix(uint64_t descriptor, bool mn_major, const Format& format, uint64_t version);

  // Reads rows `first` to `last` of M or N from a block's shared memory.
  void read(const Block& block, int first, int last, Access access, Panel& panel) const;
  std::string describe(int rows) const;

  uint32_t start;
  uint32_t leading_offset;
  uint32_t stride_offset;
  uint32_t width;
  bool mn_major;
  Format format;
};

// Unpacks a warp's 16 x 16 fragment of A, from four registers, into rows from `first` on.
void read_a_fragment(const Warp& warp, std::span<const Operand> registers, const Format& format,
                     int first, Panel& panel);

// Where register `index` of a lane lies in a warp's 16-row accumulator.
struct Position {
  int row;
  int column;
};
inline Position accumulator_position(int lane, int index) {
  return {lane / 4 + 8 * (index / 2 % 2), 8 * (index / 4) + 2 * (lane % 4) + index % 2};
}

// Adds rows `first` to `first + 16` of A times B to the 16 rows of `d`, which is stored by columns.
void multiply_16_rows(const Panel& a, int first, const Panel& b, int columns, float* d, int stride);

// The same, on an accumulator in a warp's registers.
void multiply_into_registers(Warp& warp, const Panel& a, int first, const Panel& b,
                             std::span<const Operand> addends, std::span<const Operand> results);

}  // namespace simulator
