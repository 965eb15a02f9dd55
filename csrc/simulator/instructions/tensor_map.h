// The 128-byte TMA descriptor that the host launcher writes, and the box that it describes.
#pragma once

#include "instructions/decoder.h"

namespace simulator {

inline constexpr size_t kChunkBytes = 16;  // What swizzles move, and what bulk copies count in.
inline constexpr int kHighestRank = 5;

// Where a swizzle of this many bytes puts a shared address. A width of one chunk is no swizzle.
inline uint32_t swizzle(uint32_t address, uint32_t width) {
  return address ^ (address >> 3 & (width - kChunkBytes));
}

using Coordinates = std::array<int64_t, kHighestRank>;

// The arguments of cuTensorMapEncodeTiled that describe a tensor.
struct TensorDescription {
  int driver_type;
  uint64_t base;
  std::span<const uint64_t> sizes;
  const uint64_t* strides;  // In bytes, of all axes but the first.
  const uint32_t* box;
  int swizzle_code;
};

// For launchers that leave the writing of a descriptor to the driver.
void write_tensor_map(const TensorDescription& tensor, void* descriptor);

struct TensorMap {
  static constexpr size_t kBytes = 128;

  explicit TensorMap(const uint8_t* bytes);

  uint64_t base;
  int rank;
  Type type;
  uint32_t swizzle_width;
  Coordinates sizes;
  Coordinates strides;  // In bytes.
  Coordinates box;

  // Hardware fills a clipped load with zeros by reading within this many bytes of the base.
  size_t zero_fill_reach;

  size_t row_bytes() const { return box[0] * strides[0]; }
  size_t rows() const { return box[1] * box[2] * box[3] * box[4]; }

  // A row of the box. Only its bytes from `first` to `last` lie inside the tensor.
  struct Span {
    uint64_t address;  // Of byte `first`.
    size_t first;
    size_t last;
  };
  Span clip(const Coordinates& corner, size_t row) const;
};

}  // namespace simulator
