// A decoded kernel: instructions that are ready to run, and the layout of what they name.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace simulator {

class Warp;

inline constexpr int kLanes = 32;
inline constexpr int kWarpsPerGroup = 4;

template <class T>
using PerLane = std::array<T, kLanes>;
using Row = PerLane<uint32_t>;     // 32 bits of one register, in every lane.
using Values = PerLane<uint64_t>;  // An operand, extended by its type.
using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = ~LaneMask{0};

// Iterates over the lanes of a mask.
struct Lanes {
  LaneMask mask;
  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  int operator*() const { return std::countr_zero(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const Lanes&) const = default;
};

// Registers, literals and special registers all live in rows of the warp's register file.
struct Operand {
  uint32_t row = 0;
  uint8_t bits = 32;
  bool is_signed = false;
  bool negated = false;
  bool two_rows = false;  // A 64-bit register: the low half, then the high half.
};

using Action = std::function<void(Warp&)>;

struct Instruction {
  Action action;
  std::optional<Operand> guard;
  std::optional<Operand> members;  // The lanes that must meet here first.
  bool aligned = false;            // The whole warp must meet here and execute it.
  bool is_special_function = false;
  std::vector<uint32_t> sources;
  std::vector<uint32_t> destinations;
  int line = 0;
  std::string opcode;
  std::string form;      // What calibration must cover. Empty but for tcgen05.
  std::string location;  // The line and its text, for findings.
};

// A row that holds a special register or an address when the warp starts.
struct Preset {
  uint32_t row;
  std::function<uint32_t(const Warp&, int lane)> value;
};

struct Parameter {
  size_t offset;
  size_t size;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> instructions;
  std::map<std::string, std::vector<int>> directives;
  uint32_t rows = 0;
  std::vector<std::pair<uint32_t, uint32_t>> literals;  // Row and value.
  std::vector<Preset> presets;
  std::vector<Parameter> parameters;
  std::vector<uint8_t> constants;  // Room for the parameters, and read-only module data.
  size_t dynamic_shared_start = 0;
  size_t local_bytes = 0;

  int directive(const std::string& key, int otherwise) const {
    auto found = directives.find(key);
    return found == directives.end() || found->second.empty() ? otherwise : found->second[0];
  }
};

}  // namespace simulator
