// Matrix instructions of a single warp: ldmatrix, stmatrix, movmatrix and mma.sync.
#include "instructions/matrix.h"

namespace simulator {
namespace {

using Tile = std::array<std::array<uint16_t, 8>, 8>;

// In a fragment, lane 4r + c holds elements 2c and 2c + 1 of row r: the tile's own byte order.
Row transpose(const Row& fragment) {
  Tile tile = std::bit_cast<Tile>(fragment);
  for (int row = 0; row < 8; ++row) {
    for (int column = 0; column < row; ++column) std::swap(tile[row][column], tile[column][row]);
  }
  return std::bit_cast<Row>(tile);
}

// The 8 x 8 tiles that ldmatrix and stmatrix move. Lane 8t + r has the address of row r of tile t.
struct Tiles {
  Space space;
  bool transposed;
  size_t count;

  explicit Tiles(Decoder& d)
      : space(d.space()), transposed(d.has("trans")), count(d.one_of({"x1", "x2", "x4"})[1] - '0') {
    d.require_sync_aligned();
    d.require({"m8n8", "b16"});
  }

  uint8_t* row(const Values& addresses, size_t tile, int number, const Access& access) const {
    return locate(space, addresses[8 * tile + number], kChunkBytes, kChunkBytes, access);
  }
};

Action load_matrix(Decoder& d) {
  Tiles tiles(d);
  std::vector<Operand> results = d.destinations(kU32);
  if (results.size() != tiles.count) fail("there are ", results.size(), " registers");
  return [=, address = d.address()](Warp& warp) {
    Values addresses = address.read(warp);
    Access access = warp.access(Mode::kRead);
    for (size_t tile = 0; tile < tiles.count; ++tile) {
      Row fragment;
      for (int row = 0; row < 8; ++row) {
        std::memcpy(&fragment[4 * row], tiles.row(addresses, tile, row, access), kChunkBytes);
      }
      warp.write_row(results[tile].row, tiles.transposed ? transpose(fragment) : fragment);
    }
  };
}

Action store_matrix(Decoder& d) {
  Tiles tiles(d);
  Address address = d.address();
  std::vector<Operand> sources = d.sources(kU32);
  if (sources.size() != tiles.count) fail("there are ", sources.size(), " registers");
  return [=](Warp& warp) {
    Values addresses = address.read(warp);
    Access access = warp.access(Mode::kWrite);
    for (size_t tile = 0; tile < tiles.count; ++tile) {
      Row fragment = warp.row(sources[tile].row);
      if (tiles.transposed) fragment = transpose(fragment);
      for (int row = 0; row < 8; ++row) {
        std::memcpy(tiles.row(addresses, tile, row, access), &fragment[4 * row], kChunkBytes);
      }
    }
  };
}

Action move_matrix(Decoder& d) {
  d.require_sync_aligned();
  d.require({"m8n8", "trans", "b16"});
  Operand result = d.destination(kU32), source = d.source(kU32);
  return [=](Warp& warp) { warp.write_row(result.row, transpose(warp.row(source.row))); };
}

// The tensor cores ignore the 13 low bits of a float32 register.
float as_tf32(uint32_t word) { return as_float(word & 0xffffe000); }

// A TF32 MMA is half as deep as the panels, so their other half is zeros.
void read_tf32_fragments(const Warp& warp, std::span<const Operand> left,
                         std::span<const Operand> right, Panel& a, Panel& b) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int half : {0, 1}) {
      int mn = lane / 4, k = lane % 4 + 4 * half;
      a.at(mn, k) = as_tf32(warp.row(left[2 * half].row)[lane]);
      a.at(mn + 8, k) = as_tf32(warp.row(left[2 * half + 1].row)[lane]);
      b.at(mn, k) = as_tf32(warp.row(right[half].row)[lane]);
      a.at(mn, k + 8) = a.at(mn + 8, k + 8) = b.at(mn, k + 8) = 0;
    }
  }
}

Action multiply(Decoder& d) {
  d.require_sync_aligned();
  std::string_view type = d.one_of({"f16", "bf16", "tf32"});
  d.require({type == "tf32" ? "m16n8k8" : "m16n8k16", "row", "col", "f32", "f32", type});
  std::vector<Operand> results = d.destinations(kFloat);
  std::vector<Operand> left = d.sources(kU32), right = d.sources(kU32), addends = d.sources(kFloat);
  if (results.size() != 4 || left.size() != 4 || right.size() != 2 || addends.size() != 4) {
    fail("a fragment has the wrong number of registers");
  }
  if (type == "tf32") {
    return [=](Warp& warp) {
      Panel a, b;
      read_tf32_fragments(warp, left, right, a, b);
      multiply_into_registers(warp, a, 0, b, addends, results);
    };
  }
  Format format = parse_type(type)->format;
  return [=](Warp& warp) {
    Panel a, b;
    read_a_fragment(warp, left, format, 0, a);
    for (int k = 0; k < kDepth; ++k) {
      for (int n = 0; n < 8; ++n) {
        uint32_t pair = warp.row(right[k / 8].row)[4 * n + k % 8 / 2];
        b.at(n, k) = widen(pair >> 16 * (k % 2) & 0xffff, format);
      }
    }
    multiply_into_registers(warp, a, 0, b, addends, results);
  };
}

}  // namespace

InstructionTable warp_matrix_instructions() {
  return {{"ldmatrix", load_matrix},
          {"mma", multiply},
          {"movmatrix", move_matrix},
          {"stmatrix", store_matrix}};
}

}  // namespace simulator
