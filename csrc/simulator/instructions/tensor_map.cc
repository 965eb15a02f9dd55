// NVIDIA does not document this layout. It is what the DSL's launchers write, and the same kernels
// give the same results on hardware. A bit that is not known here is refused.
#include "instructions/tensor_map.h"

namespace simulator {
namespace {

struct Field {
  int first_bit;
  int width;

  Field of_axis(int axis) const { return {first_bit + axis * width, width}; }
  uint64_t mask() const { return ~uint64_t{0} >> (64 - width) << first_bit % 64; }
};

constexpr Field kBase{0, 64};
constexpr Field kAlwaysSet{65, 1};
constexpr Field kLastAxis{68, 3};
constexpr Field kType{71, 4};
constexpr Field kSwizzle{77, 2};
constexpr Field kL2Promotion{81, 2};
constexpr Field kIsLarge{85, 1};
constexpr Field kStrideLow{64, 32};  // In chunks, from axis 1 on.
constexpr Field kStrideHigh{220, 4};
constexpr Field kLastIndex{256, 32};
constexpr Field kLastInBox{440, 8};

constexpr size_t kLargeTensorBytes = 128 * 1024;

struct Fields {
  std::array<uint64_t, 8> words{};  // The second half of a descriptor is padding.

  void put(Field field, uint64_t value) {
    if (value << field.first_bit % 64 & ~field.mask()) fail("a TMA descriptor cannot hold ", value);
    words[field.first_bit / 64] |= value << field.first_bit % 64;
  }

  // Clears the field, so that only unknown bits are left in the end.
  uint64_t take(Field field) {
    uint64_t& word = words[field.first_bit / 64];
    return (std::exchange(word, word & ~field.mask()) & field.mask()) >> field.first_bit % 64;
  }

  void refuse_the_rest() const {
    std::string bits;
    for (size_t i = 0; i < words.size(); ++i) {
      for (uint64_t left = words[i]; left; left &= left - 1) {
        bits += text(" ", 64 * i + std::countr_zero(left));
      }
    }
    if (!bits.empty()) fail("these bits of the TMA descriptor are not modelled:", bits);
  }
};

struct ElementType {
  std::string_view name;
  int code;
  int driver_code;
};

constexpr ElementType kElementTypes[] = {{"u8", 0, 0},  {"u16", 1, 1}, {"u32", 2, 2},
                                         {"s32", 3, 3}, {"u64", 4, 4}, {"s64", 5, 5},
                                         {"f16", 6, 6}, {"f32", 7, 7}, {"bf16", 10, 9}};

const ElementType& find_type(int ElementType::* key, int code) {
  auto found = std::ranges::find(kElementTypes, code, key);
  if (found == std::end(kElementTypes)) {
    fail("element type ", code, " of a TMA descriptor is not modelled");
  }
  return *found;
}

}  // namespace

void write_tensor_map(const TensorDescription& tensor, void* descriptor) {
  int rank = tensor.sizes.size();
  if (rank < 1 || rank > kHighestRank) fail("a TMA descriptor cannot have rank ", rank);
  Fields fields;
  fields.put(kBase, tensor.base);
  fields.put(kAlwaysSet, 1);
  fields.put(kLastAxis, rank - 1);
  fields.put(kType, find_type(&ElementType::driver_code, tensor.driver_type).code);
  fields.put(kSwizzle, tensor.swizzle_code);
  for (int axis = 0; axis < rank; ++axis) {
    fields.put(kLastIndex.of_axis(axis), tensor.sizes[axis] - 1);
    fields.put(kLastInBox.of_axis(axis), tensor.box[axis] - 1);
    if (axis == 0) continue;
    uint64_t stride = tensor.strides[axis - 1];
    if (stride % kChunkBytes) fail("a TMA descriptor cannot have a stride of ", stride, " bytes");
    fields.put(kStrideLow.of_axis(axis), uint32_t(stride / kChunkBytes));
    fields.put(kStrideHigh.of_axis(axis), stride / kChunkBytes >> 32);
  }
  std::memcpy(descriptor, &fields.words, sizeof fields.words);
}

TensorMap::TensorMap(const uint8_t* bytes) {
  Fields fields;
  std::memcpy(&fields.words, bytes, sizeof fields.words);
  if (!fields.take(kAlwaysSet)) fail("this is not the TMA descriptor of a tiled tensor");
  base = fields.take(kBase);
  rank = fields.take(kLastAxis) + 1;
  type = *parse_type(find_type(&ElementType::code, fields.take(kType)).name);
  swizzle_width = kChunkBytes << fields.take(kSwizzle);
  fields.take(kL2Promotion);
  zero_fill_reach = fields.take(kIsLarge) ? kLargeTensorBytes : 1;
  strides[0] = type.bits / 8;
  for (int axis = 1; axis < kHighestRank; ++axis) {
    uint64_t chunks = fields.take(kStrideLow.of_axis(axis)) | fields.take(kStrideHigh.of_axis(axis))
                                                                  << 32;
    strides[axis] = chunks * kChunkBytes;
  }
  for (int axis = 0; axis < kHighestRank; ++axis) {
    sizes[axis] = fields.take(kLastIndex.of_axis(axis)) + 1;
    box[axis] = fields.take(kLastInBox.of_axis(axis)) + 1;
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
