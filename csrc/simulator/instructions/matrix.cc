#include "instructions/matrix.h"

namespace simulator {
namespace {

constexpr int kChunkElements = 8;
constexpr int kRows = 16;
constexpr uint32_t kSwizzleWidths[] = {16, 128, 64, 32};

uint32_t field(uint64_t descriptor, int first_bit) {
  return (descriptor >> first_bit & 0x3fff) * kChunkBytes;
}

// The address, before the swizzle, of the chunk that starts at this element.
uint32_t chunk_address(const SharedMatrix& matrix, int mn, int k) {
  const auto& [start, leading, stride, width, mn_major, format] = matrix;
  bool swizzled = width > kChunkBytes;
  if (!mn_major) {
    return start + mn % 8 * width + mn / 8 * stride + k / 8 * (swizzled ? kChunkBytes : leading);
  }
  uint32_t bytes = 2 * mn;
  return start + bytes % width + bytes / width * (swizzled ? leading : stride) + k % 8 * width +
         k / 8 * (swizzled ? stride : leading);
}

std::array<float, kChunkElements> widen_chunk(const uint8_t* bytes, const Format& format) {
  std::array<uint16_t, kChunkElements> codes;
  std::memcpy(codes.data(), bytes, kChunkBytes);
  std::array<float, kChunkElements> values;
  if (format == kBf16) {
    for (int i = 0; i < kChunkElements; ++i) values[i] = widen(codes[i], kBf16);
  } else {
    for (int i = 0; i < kChunkElements; ++i) values[i] = widen(codes[i], kF16);
  }
  return values;
}

}  // namespace

void Panel::negate(int width) {
  for (float* row : values_) std::transform(row, row + width, row, std::negate<float>{});
}

SharedMatrix::SharedMatrix(uint64_t descriptor, bool transposed, const Format& elements,
                           uint64_t version)
    : start(field(descriptor, 0)),
      leading_offset(field(descriptor, 16)),
      stride_offset(field(descriptor, 32)),
      width(kSwizzleWidths[descriptor >> 62]),
      mn_major(transposed),
      format(elements) {
  constexpr uint64_t kFields = 0xc000'3fff'3fff'3fff;
  if (uint64_t unknown = (descriptor & ~kFields) ^ version << 46) {
    fail("bit ", std::countr_zero(unknown), " of matrix descriptor ", Hex{descriptor},
         " is not modelled");
  }
}

void SharedMatrix::read(const Block& block, int first, int last, Access access,
                        Panel& panel) const {
  access.stamp.layout = width;
  for (int mn = first; mn < last; mn += mn_major ? kChunkElements : 1) {
    for (int k = 0; k < kDepth; k += mn_major ? 1 : kChunkElements) {
      uint32_t offset = swizzle(chunk_address(*this, mn, k), width);
      uint64_t address = shared_address(block.rank, offset);
      auto values =
          widen_chunk(locate(Space::kCluster, address, kChunkBytes, kChunkBytes, access), format);
      for (int i = 0; i < kChunkElements; ++i) {
        (mn_major ? panel.at(mn + i, k) : panel.at(mn, k + i)) = values[i];
      }
    }
  }
}

std::string SharedMatrix::describe(int rows) const {
  std::string layout = mn_major ? "MN-major, " : "K-major, ";
  if (width == kChunkBytes) return layout + "no swizzle";
  layout += std::to_string(width) + "-byte swizzle";
  if (!mn_major) return layout;
  if (2 * uint32_t(rows) % width) return layout + ", ending within an atom";
  return 2 * uint32_t(rows) > width ? layout + ", several atoms wide" : layout;
}

void read_a_fragment(const Warp& warp, std::span<const Operand> registers, const Format& format,
                     int first, Panel& panel) {
  for (int index = 0; index < 8; ++index) {
    const Row& pairs = warp.row(registers[index / 2].row);
    for (int lane = 0; lane < kLanes; ++lane) {
      auto [row, k] = accumulator_position(lane, index);
      panel.at(first + row, k) = widen(pairs[lane] >> 16 * (index % 2) & 0xffff, format);
    }
  }
}

// Products of 16-bit and TF32 floats are exact in f32, so only the sums round.
void multiply_16_rows(const Panel& a, int first, const Panel& b, int columns, float* d,
                      int stride) {
  using Half = float __attribute__((vector_size(kRows / 2 * sizeof(float)), aligned(4), may_alias));
  constexpr int kColumnsAtOnce = 4;
  for (int n = 0; n < columns; n += kColumnsAtOnce, d += kColumnsAtOnce * stride) {
    Half sums[kColumnsAtOnce][2] = {};
    for (int k = 0; k < kDepth; ++k) {
      const Half* rows = reinterpret_cast<const Half*>(&a.at(first, k));
      for (int j = 0; j < kColumnsAtOnce; ++j) {
        for (int half : {0, 1}) sums[j][half] += rows[half] * b.at(n + j, k);
      }
    }
    for (int j = 0; j < kColumnsAtOnce; ++j) {
      for (int half : {0, 1}) reinterpret_cast<Half*>(d + j * stride)[half] += sums[j][half];
    }
  }
}

void multiply_into_registers(Warp& warp, const Panel& a, int first, const Panel& b,
                             std::span<const Operand> addends, std::span<const Operand> results) {
  int columns = 2 * results.size();
  float product[Panel::kWidest][kRows];
  std::memset(product, 0, columns * sizeof product[0]);
  multiply_16_rows(a, first, b, columns, product[0], kRows);
  for (size_t index = 0; index < results.size(); ++index) {
    Row sums = addends.empty() ? Row{} : warp.row(addends[index].row);
    for (int lane = 0; lane < kLanes; ++lane) {
      auto [row, column] = accumulator_position(lane, index);
      sums[lane] = as_bits(as_float(sums[lane]) + product[column][row]);
    }
    warp.row(results[index].row) = sums;
  }
}

}  // namespace simulator
