// Blackwell's tensor memory: allocation, loads and stores, and their waits and fences.
#include "instructions/matrix.h"
#include "instructions/tensor_memory.h"

namespace simulator {
namespace {

int read_column_count(const Warp& warp, const Operand& operand) {
  uint64_t count = warp.read_uniform(operand);
  if (count < 32 || count > kTensorColumns || !std::has_single_bit(count)) {
    fail("tensor memory cannot be allocated or freed in ", count, " columns");
  }
  return count;
}

bool is_free(const Block& block, int first, int count) {
  return std::ranges::none_of(block.tensor_allocations, [&](const auto& taken) {
    return taken.first < first + count && first < taken.first + taken.second;
  });
}

// Takes the highest free columns, so that a kernel cannot get away with assuming address 0. The
// blocks of a pair allocate and free together, so the same columns are free in both.
std::optional<int> claim_columns(std::span<Block* const> blocks, int count) {
  for (int first = kTensorColumns - count; first >= 0; first -= count) {
    if (!is_free(*blocks[0], first, count)) continue;
    for (Block* block : blocks) {
      block->tensor_allocations[first] = count;
      block->storage.tensor.resize(kTensorColumns * kTensorLanes);
      std::memset(&block->storage.tensor[first * kTensorLanes], kPoison,
                  count * kTensorLanes * sizeof(float));
      block->storage.tensor_shadow.forget(first * kWarpsPerGroup, count * kWarpsPerGroup);
    }
    return first;
  }
  return std::nullopt;
}

Action allocate(Decoder& d) {
  d.require_sync_aligned();
  d.require({"b32"});
  CtaGroup group(d);
  Space space = d.space();
  Address result = d.address();
  return [=, columns = d.source(kU32)](Warp& warp) {
    int count = read_column_count(warp, columns);
    int& largest = warp.block.largest_tensor_allocation;
    if (!largest) fail("the block has relinquished its permit to allocate");
    if (count > largest) fail("an allocation may not be larger than the one before it");
    largest = count;
    warp.block.tensor_address_at =
        locate(space, result.read_uniform(warp), 4, 4, warp.access(Mode::kWrite));
    auto claim = [blocks = group.blocks(warp), count] {
      std::optional<int> first = claim_columns(blocks, count);
      if (!first) return false;
      for (Block* block : blocks) std::memcpy(block->tensor_address_at, &*first, 4);
      return true;
    };
    group.collectively(warp, count, claim,
                       [count] { return text("wait for ", count, " columns of tensor memory"); });
  };
}

// Freeing counts as a write, so every use must be ordered before it. Either warp of a pair may be
// the one that frees both halves; as atomic writes, those two do not race with each other.
Action deallocate(Decoder& d) {
  d.require_sync_aligned();
  d.require({"b32"});
  CtaGroup group(d);
  Operand address = d.source(kU32), columns = d.source(kU32);
  return [=](Warp& warp) {
    int first = warp.read_uniform(address), count = read_column_count(warp, columns);
    auto taken = warp.block.tensor_allocations.find(first);
    if (taken == warp.block.tensor_allocations.end() || taken->second != count) {
      fail("no allocation has ", count, " columns from tensor memory address ",
           Hex{uint32_t(first)});
    }
    std::vector<Block*> blocks = group.blocks(warp);
    for (Block* block : blocks) {
      for (int quarter = 0; quarter < kWarpsPerGroup; ++quarter) {
        locate_tensor(*block, quarter, kAllLanes, first, count, warp.access(Mode::kAtomicWrite));
      }
    }
    group.collectively(warp, first, [blocks, first] {
      for (Block* block : blocks) block->tensor_allocations.erase(first);
      return true;
    });
  };
}

Action relinquish(Decoder& d) {
  d.require_sync_aligned();
  return [group = CtaGroup(d)](Warp& warp) {
    warp.block.largest_tensor_allocation = 0;
    group.collectively(warp, 0, [] { return true; });
  };
}

// How tcgen05.ld and tcgen05.st spread tensor memory over a warp's registers.
struct Shape {
  int lanes;
  int registers;  // In each repeat, as are the columns.
  int columns;
  Position (*position)(int thread, int index);
};

const std::map<std::string_view, Shape> kShapes = {
    {"32x32b", {32, 1, 1, [](int t, int i) { return Position{t, i}; }}},
    {"16x256b", {16, 4, 8, accumulator_position}},
};

// Hardware takes the quarter from the warp, whatever the address says. The ISA wants them equal.
int lane_in_quarter(const Warp& warp, const TensorAddress& start, const Shape& shape) {
  int first = warp.index % kWarpsPerGroup * kLanes, lane = start.lane % kLanes;
  if (start.lane != first + lane && warp.grid().settings.enforces(Rule::kTensorLanes)) {
    fail("this warp reaches tensor memory lanes ", first, " to ", first + kLanes - 1,
         " only, and its address has lane ", start.lane, cite(Rule::kTensorLanes));
  }
  if (lane % shape.lanes) {
    fail("misaligned access: ", shape.lanes, " tensor memory lanes from lane ", start.lane);
  }
  return lane;
}

template <bool stores>
Action transfer(Decoder& d) {
  d.require_sync_aligned();
  d.require({"b32"});
  std::string_view name = d.one_of({"32x32b", "16x256b"});
  Shape shape = kShapes.at(name);
  std::vector<Operand> registers = stores ? std::vector<Operand>() : d.destinations(kU32);
  Address address = d.address();
  if (stores) registers = d.sources(kU32);
  int repeats = registers.size() / shape.registers;
  d.require({text("x", repeats)});
  return [=](Warp& warp) {
    TensorAddress start(address.read_uniform(warp));
    int quarter = warp.index % kWarpsPerGroup, lane = lane_in_quarter(warp, start, shape);
    Access access = stores ? warp.issue(warp.tensor.stores, Unit::kTensorStore, Mode::kWrite)
                           : warp.issue(warp.tensor.loads, Unit::kTensorLoad, Mode::kRead);
    LaneMask lanes = kAllLanes >> (kLanes - shape.lanes) << lane;
    float* cells =
        locate_tensor(warp.block, quarter, lanes, start.column, repeats * shape.columns, access) +
        lane;
    for (size_t index = 0; index < registers.size(); ++index) {
      Row& row = warp.row(registers[index].row);
      for (int thread = 0; thread < kLanes; ++thread) {
        Position position = shape.position(thread, index);
        float& cell = cells[position.column * kTensorLanes + position.row];
        if (stores) cell = as_float(row[thread]);
        if (!stores) row[thread] = as_bits(cell);
      }
    }
    warp.trace(access.stamp, start.column);
    if (!stores && !warp.grid().settings.enforces(Rule::kTensorLoadWait)) {
      warp.clock.learn(access.stamp.agent, access.stamp.epoch);
    }
  };
}

template <Stream TensorCoreState::* stream>
Action wait(Decoder& d) {
  d.require_sync_aligned();
  return [](Warp& warp) {
    warp.clock.learn((warp.tensor.*stream).agent, (warp.tensor.*stream).issued);
  };
}

Action fence_before_sync(Decoder&) {
  return [](Warp& warp) { warp.tensor.fence_before_sync(warp.clock); };
}

Action fence_after_sync(Decoder&) {
  return [](Warp& warp) { warp.tensor.after_fence = warp.clock; };
}

}  // namespace

float* locate_tensor(Block& block, int quarter, LaneMask lanes, int column, int columns,
                     const Access& access) {
  int covered = column;
  for (auto [first, count] : block.tensor_allocations) {
    if (first <= covered) covered = std::max(covered, first + count);
  }
  if (covered < column + columns) {
    fail("out of bounds: tensor memory column ", covered, " is not allocated");
  }
  for (int at = column; at < column + columns; ++at) {
    block.storage.tensor_shadow.touch(at * kWarpsPerGroup + quarter, lanes, access);
  }
  return &block.storage.tensor[column * kTensorLanes + quarter * kLanes];
}

InstructionTable tcgen05_memory_instructions() {
  return {
      {"tcgen05.alloc", allocate},
      {"tcgen05.dealloc", deallocate},
      {"tcgen05.fence::after_thread_sync", fence_after_sync},
      {"tcgen05.fence::before_thread_sync", fence_before_sync},
      {"tcgen05.ld", transfer<false>},
      {"tcgen05.relinquish_alloc_permit", relinquish},
      {"tcgen05.st", transfer<true>},
      {"tcgen05.wait::ld", wait<&TensorCoreState::loads>},
      {"tcgen05.wait::st", wait<&TensorCoreState::stores>},
  };
}

}  // namespace simulator
