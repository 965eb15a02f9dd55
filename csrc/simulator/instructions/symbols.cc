#include "instructions/symbols.h"

#include "machine/grid.h"

namespace simulator {
namespace {

using Scalar = uint32_t (*)(const Warp&, int lane);
using Vector = Dim3 (*)(const Warp&, int lane);

const Launch& launch(const Warp& warp) { return warp.grid().launch; }

const std::map<std::string, Scalar> kScalars = {
    {"%laneid", [](const Warp&, int lane) -> uint32_t { return lane; }},
    {"%warpid", [](const Warp& warp, int) -> uint32_t { return warp.index; }},
    {"%lanemask_eq", [](const Warp&, int lane) { return 1u << lane; }},
    {"%lanemask_lt", [](const Warp&, int lane) { return (1u << lane) - 1; }},
    {"%lanemask_le", [](const Warp&, int lane) { return (2u << lane) - 1; }},
    {"%lanemask_gt", [](const Warp&, int lane) { return ~((2u << lane) - 1); }},
    {"%lanemask_ge", [](const Warp&, int lane) { return ~((1u << lane) - 1); }},
    {"%nsmid", [](const Warp& warp, int) -> uint32_t { return warp.grid().settings.sm_count; }},
    {"%cluster_ctarank", [](const Warp& warp, int) -> uint32_t { return warp.block.rank; }},
    {"%cluster_nctarank",
     [](const Warp& warp, int) -> uint32_t { return volume(launch(warp).cluster); }},
    {"%dynamic_smem_size",
     [](const Warp& warp, int) -> uint32_t { return launch(warp).dynamic_shared_bytes; }},
    {"WARP_SZ", [](const Warp&, int) -> uint32_t { return kLanes; }},
};

const std::map<std::string, Vector> kVectors = {
    {"%tid", [](const Warp& warp,
                int lane) { return unflatten(warp.index * kLanes + lane, launch(warp).threads); }},
    {"%ntid", [](const Warp& warp, int) { return launch(warp).threads; }},
    {"%ctaid", [](const Warp& warp, int) { return warp.block.position; }},
    {"%nctaid", [](const Warp& warp, int) { return launch(warp).blocks; }},
    {"%clusterid", [](const Warp& warp,
                      int) { return unflatten(warp.cluster().number, launch(warp).clusters()); }},
    {"%nclusterid", [](const Warp& warp, int) { return launch(warp).clusters(); }},
    {"%cluster_ctaid",
     [](const Warp& warp, int) { return unflatten(warp.block.rank, launch(warp).cluster); }},
    {"%cluster_nctaid", [](const Warp& warp, int) { return launch(warp).cluster; }},
};

std::function<uint32_t(const Warp&, int)> special_register(const std::string& name) {
  if (auto scalar = kScalars.find(name); scalar != kScalars.end()) return scalar->second;
  for (int axis = 0; axis < 3; ++axis) {
    if (!name.ends_with(text(".", "xyz"[axis]))) continue;
    auto vector = kVectors.find(name.substr(0, name.size() - 2));
    if (vector == kVectors.end()) break;
    return
        [axis, get = vector->second](const Warp& warp, int lane) { return get(warp, lane)[axis]; };
  }
  fail("'", name, "' is not declared, or not modelled");
}

// Returns where the variable starts, and moves `end` past it.
size_t append(const ptx::Variable& variable, size_t& end) {
  size_t start = (end + variable.alignment - 1) / variable.alignment * variable.alignment;
  end = start + variable.size;
  return start;
}

}  // namespace

Symbols::Symbols(const ptx::Entry& entry, Kernel& kernel) : entry_(entry), kernel_(kernel) {
  globals_["_"] = {allocate(64), 64, true};
  kernel.dynamic_shared_start = kReservedSharedBytes;
  auto is_dynamic = [](const ptx::Variable& v) { return v.space == "shared" && v.size == 0; };
  for (const ptx::Variable& variable : entry.variables) {
    if (!is_dynamic(variable)) place(variable);
  }
  for (const ptx::Variable& variable : entry.variables) {
    if (is_dynamic(variable)) place(variable);
  }
}

void Symbols::place(const ptx::Variable& variable) {
  if (variable.space == "shared") {
    return place_shared(variable.name, append(variable, kernel_.dynamic_shared_start));
  }
  if (variable.space == "local") {
    globals_[variable.name] = {literal(append(variable, kernel_.local_bytes)), 64, false};
    return;
  }
  size_t end = kernel_.constants.size();
  size_t start = append(variable, end);
  kernel_.constants.resize(end);
  std::copy_n(variable.contents.begin(), std::min(variable.contents.size(), variable.size),
              kernel_.constants.begin() + start);
  if (variable.space == "param") kernel_.parameters.push_back({start, variable.size});
  globals_[variable.name] = {literal(kConstantWindow + start), 64, false};
}

void Symbols::place_shared(const std::string& name, size_t offset) {
  uint32_t row = allocate(64);
  kernel_.presets.push_back(
      {row, [offset](const Warp& warp, int) { return shared_address(warp.block.rank, offset); }});
  kernel_.literals.emplace_back(row + 1, 0);
  globals_[name] = {row, 64, false};
}

uint32_t Symbols::allocate(int bits) {
  return std::exchange(kernel_.rows, kernel_.rows + (bits == 64 ? 2 : 1));
}

std::optional<Symbols::Register> Symbols::declared(const std::string& name, int scope) {
  std::string stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (; scope >= 0; scope = entry_.scopes[scope].parent) {
    const ptx::Scope& names = entry_.scopes[scope];
    auto found = names.register_bits.find(name);
    if (found == names.register_bits.end()) {
      found = names.numbered_register_bits.find(stem);
      if (stem == name || found == names.numbered_register_bits.end()) continue;
    }
    auto [known, is_new] = registers_.try_emplace({scope, name});
    if (is_new) known->second = {allocate(found->second), found->second, true};
    return known->second;
  }
  return std::nullopt;
}

Symbols::Register Symbols::find(const std::string& name, int scope) {
  if (std::optional<Register> found = declared(name, scope)) return *found;
  if (!globals_.contains(name)) {
    kernel_.presets.push_back({kernel_.rows, special_register(name)});
    globals_[name] = {allocate(32), 32, false};
  }
  return globals_[name];
}

uint32_t Symbols::literal(uint64_t value) {
  auto [known, is_new] = literals_.try_emplace(value);
  if (is_new) {
    known->second = allocate(64);
    kernel_.literals.emplace_back(known->second, value);
    kernel_.literals.emplace_back(known->second + 1, value >> 32);
  }
  return known->second;
}

int Symbols::label(const std::string& name, int scope) const {
  for (; scope >= 0; scope = entry_.scopes[scope].parent) {
    const auto& labels = entry_.scopes[scope].labels;
    if (labels.contains(name)) return labels.at(name);
  }
  fail("there is no label '", name, "'");
}

std::vector<int> Symbols::label_table(const std::string& name, int scope) const {
  for (; scope >= 0; scope = entry_.scopes[scope].parent) {
    const auto& tables = entry_.scopes[scope].branch_targets;
    if (!tables.contains(name)) continue;
    std::vector<int> positions;
    for (const std::string& target : tables.at(name)) positions.push_back(label(target, scope));
    return positions;
  }
  fail("there is no table of branch targets '", name, "'");
}

}  // namespace simulator
