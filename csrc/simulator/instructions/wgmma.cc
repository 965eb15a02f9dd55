// Hopper's warpgroup MMA. The four warps meet, and the last to come multiplies for all.
#include "instructions/matrix.h"

namespace simulator {
namespace {

constexpr int kRowsPerWarp = 16;
constexpr uint64_t kVersion = 0;  // Of matrix descriptors.

class Multiply {
 public:
  explicit Multiply(Decoder& d) {
    d.require_sync_aligned();
    d.require({"f32"});
    std::string_view type = d.one_of({"f16", "bf16"});
    d.require({type});
    format_ = parse_type(type)->format;
    accumulator_ = d.destinations(kFloat);
    columns_ = 2 * accumulator_.size();
    if (columns_ % 8 || columns_ > Panel::kWidest) {
      fail("there are ", accumulator_.size(), " accumulators");
    }
    d.require({text("m64n", columns_, "k16")});
    a_in_registers_ = d.next_length() == 4;
    a_ = a_in_registers_ ? d.sources(kU32) : std::vector{d.source(kU64)};
    b_ = d.source(kU64);
    accumulates_ = d.source(kPredicate);
    int64_t scale_a = d.constant(), scale_b = d.constant();
    negates_ = scale_a * scale_b < 0;
    a_mn_major_ = !a_in_registers_ && d.constant();
    b_mn_major_ = d.constant();
  }

  void operator()(Warp& warp) const {
    Warpgroup& group = warp.block.warpgroups[warp.index / kWarpsPerGroup];
    if (!warp.wgmma.fenced) fail("no wgmma.fence comes before the first wgmma");
    if (group.arrived++ && group.instruction != warp.instruction) {
      fail("another warp of the warpgroup is at ", group.instruction->location);
    }
    group.instruction = warp.instruction;
    uint32_t epoch = ++warp.wgmma.issued;
    warp.wgmma.row_epochs.resize(warp.grid().kernel.rows);
    for (const Operand& result : accumulator_) warp.wgmma.row_epochs[result.row] = epoch;
    if (group.arrived == kWarpsPerGroup) {
      group.arrived = 0;
      multiply(warp, warp.issue(group.mma, Unit::kWgmma, Mode::kRead));
    }
    warp.block_until([&group, epoch] { return group.mma.issued >= epoch; },
                     [] { return "wait for the rest of their warpgroup"; });
  }

 private:
  // Each warp answers for its own rows of A, and all four for B.
  void multiply(Warp& last, Access access) const {
    auto warps = std::ranges::subrange(
        last.block.warps.begin() + last.index / kWarpsPerGroup * kWarpsPerGroup,
        last.block.warps.begin() + (last.index / kWarpsPerGroup + 1) * kWarpsPerGroup);
    uint64_t b_descriptor = last.read_uniform(b_);
    Clock known_to_all = last.clock;
    for (const Warp& warp : warps) {
      known_to_all.meet(warp.clock);
      if (warp.read(b_)[0] != b_descriptor) {
        fail("the warps of the warpgroup have different descriptors of B");
      }
    }
    Panel a, b;
    access.clock = &known_to_all;
    SharedMatrix(b_descriptor, b_mn_major_, format_, kVersion)
        .read(last.block, 0, columns_, access, b);
    if (negates_) b.negate(columns_);
    for (Warp& warp : warps) {
      int first = warp.index % kWarpsPerGroup * kRowsPerWarp;
      access.clock = &warp.clock;
      if (a_in_registers_) {
        read_a_fragment(warp, a_, format_, first, a);
      } else {
        SharedMatrix(warp.read(a_[0])[0], a_mn_major_, format_, kVersion)
            .read(warp.block, first, first + kRowsPerWarp, access, a);
      }
      std::span<const Operand> addends = accumulator_;
      multiply_into_registers(warp, a, first, b,
                              warp.read_predicate(accumulates_) ? addends : addends.first(0),
                              accumulator_);
    }
  }

  Format format_;
  int columns_;
  std::vector<Operand> accumulator_, a_;
  Operand b_, accumulates_;
  bool a_in_registers_, negates_, a_mn_major_, b_mn_major_;
};

Action multiply(Decoder& d) { return Multiply(d); }

Action fence(Decoder& d) {
  d.require_sync_aligned();
  return [](Warp& warp) { warp.wgmma.fenced = true; };
}

Action commit_group(Decoder& d) {
  d.require_sync_aligned();
  return [](Warp& warp) { warp.wgmma.groups.push_back(warp.wgmma.issued); };
}

Action wait_group(Decoder& d) {
  d.require_sync_aligned();
  return [keep = static_cast<size_t>(d.constant())](Warp& warp) {
    WgmmaState& state = warp.wgmma;
    for (; state.groups.size() > keep; state.groups.pop_front()) {
      state.awaited = state.groups.front();
    }
    warp.clock.learn(warp.block.warpgroups[warp.index / kWarpsPerGroup].mma.agent, state.awaited);
  };
}

}  // namespace

InstructionTable wgmma_instructions() {
  return {
      {"wgmma.commit_group", commit_group},
      {"wgmma.fence", fence},
      {"wgmma.mma_async", multiply},
      {"wgmma.wait_group", wait_group},
  };
}

}  // namespace simulator
