// NVIDIA does not document this layout. It is what the DSL's launchers write, and is confirmed by
// comparing results with hardware. A bit that is not known here is refused.
#include "instructions/tensor_map.h"

#include <utility>

namespace simulator {
namespace {

// Reads fields of a descriptor, and remembers which bits are left.
class Fields {
 public:
  explicit Fields(const uint8_t* bytes) { std::memcpy(words_.data(), bytes, sizeof words_); }

  uint64_t take(int first_bit, int width) {
    uint64_t& word = words_[first_bit / 64];
    uint64_t mask = ~uint64_t{0} >> (64 - width) << first_bit % 64;
    return (std::exchange(word, word & ~mask) & mask) >> first_bit % 64;
  }

  void refuse_the_rest() const {
    std::string bits;
    for (size_t i = 0; i < words_.size(); ++i) {
      for (uint64_t left = words_[i]; left; left &= left - 1) bits += text(" ", 64 * i + std::countr_zero(left));
    }
    if (!bits.empty()) fail("these bits of the TMA descriptor are not modelled:", bits);
  }

 private:
  std::array<uint64_t, 8> words_;  // The second half of a descriptor is padding.
};

Type element_type(uint64_t code) {
  static const std::map<uint64_t, std::string_view> names = {
      {0, "u8"}, {1, "u16"}, {2, "u32"}, {3, "s32"}, {4, "u64"}, {5, "s64"}, {6, "f16"}, {7, "f32"}, {10, "bf16"}};
  if (!names.contains(code)) fail("element type ", code, " of the TMA descriptor is not modelled");
  return *parse_type(names.at(code));
}

}  // namespace

TensorMap::TensorMap(const uint8_t* bytes) {
  Fields fields(bytes);
  base = fields.take(0, 64);
  if (!fields.take(65, 1)) fail("this is not a TMA descriptor of a tiled tensor");
  rank = fields.take(68, 3) + 1;
  type = element_type(fields.take(71, 4));
  swizzle_width = kChunkBytes << fields.take(77, 2);
  fields.take(81, 2);  // L2 promotion.
  fields.take(85, 1);  // Set for large tensors, with no effect on the data.
  strides[0] = type.bits / 8;
  for (int axis = 0; axis < kHighestRank; ++axis) {
    if (axis) strides[axis] = (fields.take(64 + 32 * axis, 32) | fields.take(220 + 4 * axis, 4) << 32) * kChunkBytes;
    sizes[axis] = fields.take(256 + 32 * axis, 32) + 1;
    box[axis] = fields.take(440 + 8 * axis, 8) + 1;
    if (axis >= rank) sizes[axis] = box[axis] = 1;
  }
  fields.refuse_the_rest();
  if (base % kChunkBytes) fail("misaligned TMA descriptor: its base is ", Hex{base});
  if (row_bytes() % kChunkBytes) fail("a TMA box cannot have rows of ", row_bytes(), " bytes");
  if (swizzle_width > kChunkBytes && row_bytes() != swizzle_width) {
    fail("a ", swizzle_width, "-byte swizzle of ", row_bytes(), "-byte rows is not modelled");
  }
}

TensorMap::Span TensorMap::clip(const Coordinates& corner, size_t row) const {
  int64_t first = std::clamp<int64_t>(-corner[0], 0, box[0]);
  int64_t last = std::clamp<int64_t>(sizes[0] - corner[0], first, box[0]);
  uint64_t address = base + (corner[0] + first) * strides[0];
  for (int axis = 1; axis < rank; ++axis) {
    int64_t position = corner[axis] + row % box[axis];
    row /= box[axis];
    if (position < 0 || position >= sizes[axis]) return {0, 0, 0};
    address += uint64_t(position) * strides[axis];
  }
  return {address, size_t(first * strides[0]), size_t(last * strides[0])};
}

}  // namespace simulator
