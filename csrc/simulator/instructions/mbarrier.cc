// The instructions on mbarriers. A barrier's state token is its phase.
#include "instructions/semantics.h"

namespace simulator {
namespace {

// A barrier operand, as a shared::cluster address.
class BarrierAddress {
 public:
  explicit BarrierAddress(Decoder& d) : space_(d.space()), address_(d.address()) {
    Semantics semantics(d);
    d.require({"b64"});
  }

  Values read(const Warp& warp) const {
    Values addresses = address_.read(warp);
    for (int lane : Lanes{warp.active}) {
      if (space_ == Space::kGeneric) addresses[lane] -= kSharedWindow;
      if (space_ == Space::kShared && &warp.cluster().block_at(addresses[lane]) != &warp.block) {
        fail("the mbarrier of another block needs .shared::cluster");
      }
    }
    return addresses;
  }

 private:
  Space space_;
  Address address_;
};

Action initialise(Decoder& d) {
  BarrierAddress barrier(d);
  return [=, count = d.source(kU32)](Warp& warp) {
    Values addresses = barrier.read(warp);
    for (int lane : Lanes{warp.active}) {
      Mbarrier::create(warp, addresses[lane], warp.row(count.row)[lane]);
    }
  };
}

Action invalidate(Decoder& d) {
  return [barrier = BarrierAddress(d)](Warp& warp) {
    Values addresses = barrier.read(warp);
    for (int lane : Lanes{warp.active}) Mbarrier::destroy(warp, addresses[lane]);
  };
}

// Calls visit(barrier, lane) for each active lane, after first(barrier) for each new barrier.
template <class First, class Visit>
void for_each_lane(Warp& warp, const BarrierAddress& operand, First first, Visit visit) {
  Values addresses = operand.read(warp);
  Mbarrier* barrier = nullptr;
  uint64_t address = 0;
  for (int lane : Lanes{warp.active}) {
    if (!barrier || address != addresses[lane]) {
      address = addresses[lane];
      barrier = &Mbarrier::at(warp, address);
      first(*barrier);
    }
    visit(*barrier, lane);
  }
}

Action arrive(Decoder& d) {
  bool expects_bytes = d.has("expect_tx");
  Operand state = d.destination(kU64);
  BarrierAddress address(d);
  std::optional<Operand> amount = d.more() ? std::optional(d.source(kU32)) : std::nullopt;
  return [=](Warp& warp) {
    Values phases{};
    auto publish = [&](Mbarrier& barrier) { barrier.publish(warp.clock); };
    for_each_lane(warp, address, publish, [&](Mbarrier& barrier, int lane) {
      uint32_t value = amount ? warp.row(amount->row)[lane] : 1;
      phases[lane] = barrier.phase();
      if (expects_bytes) barrier.expect_bytes(value);
      barrier.arrive(expects_bytes ? 1 : value);
    });
    warp.tick();
    warp.write(state, phases);
  };
}

template <void (Mbarrier::*change)(int64_t)>
Action change_bytes(Decoder& d) {
  BarrierAddress address(d);
  return [=, bytes = d.source(kU32)](Warp& warp) {
    for_each_lane(
        warp, address, [](Mbarrier&) {},
        [&](Mbarrier& barrier, int lane) { (barrier.*change)(warp.row(bytes.row)[lane]); });
  };
}

Action test(Decoder& d) {
  d.has("parity");  // A state token has its phase's parity too.
  Operand result = d.destination(kPredicate);
  BarrierAddress address(d);
  Operand phase = d.source(kU32);
  if (d.more()) d.source(kU32);  // A hint of how long to suspend.
  return [=](Warp& warp) {
    LaneMask passed = 0;
    std::array<std::optional<bool>, 2> over;
    for_each_lane(
        warp, address, [&](Mbarrier&) { over = {}; },
        [&](Mbarrier& barrier, int lane) {
          uint32_t parity = warp.row(phase.row)[lane] & 1;
          if (!over[parity]) {
            over[parity] = barrier.observe(warp, parity);
            if (!*over[parity]) {
              warp.yield_after_failed_poll([&barrier] { return "wait on " + barrier.describe(); });
            }
          }
          passed |= LaneMask{*over[parity]} << lane;
        });
    warp.write_predicate(result, passed);
  };
}

Action arrive_after_cp_async(Decoder& d) {
  bool counted_at_init = d.has("noinc");
  return [=, address = BarrierAddress(d)](Warp& warp) {
    Clock copies = warp.clock;
    copies.learn(warp.cp_async.agent, warp.cp_async.issued);
    auto publish = [&](Mbarrier& barrier) { barrier.publish(copies); };
    for_each_lane(warp, address, publish, [&](Mbarrier& barrier, int) {
      if (counted_at_init) barrier.arrive(1);
    });
    warp.tick();
  };
}

}  // namespace

InstructionTable mbarrier_instructions() {
  return {
      {"cp.async.mbarrier.arrive", arrive_after_cp_async},
      {"mbarrier.arrive", arrive},
      {"mbarrier.complete_tx", change_bytes<&Mbarrier::complete_bytes>},
      {"mbarrier.expect_tx", change_bytes<&Mbarrier::expect_bytes>},
      {"mbarrier.init", initialise},
      {"mbarrier.inval", invalidate},
      {"mbarrier.test_wait", test},
      {"mbarrier.try_wait", test},
  };
}

}  // namespace simulator
