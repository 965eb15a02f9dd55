// Loads, stores and prefetches by single threads.
#include "instructions/semantics.h"

namespace simulator {
namespace {

constexpr size_t kLongestVector = 8;

// What ld and st have in common: a vector of elements at each lane's address.
struct Transfer {
  Semantics semantics;
  Space space;
  bool has_policy;
  Type type;
  size_t element;
  size_t size;

  explicit Transfer(Decoder& d)
      : semantics(d),
        space(d.space()),
        has_policy(take_cache_hints(d)),
        type(d.type()),
        element(type.bits / 8) {
    std::string_view vector = d.option({"v2", "v4", "v8"});
    size = element * (vector.empty() ? 1 : vector[1] - '0');
  }

  void finish(Decoder& d, size_t count) const {
    if (count * element != size || !size) fail("the vector has ", count, " elements");
    if (has_policy) d.source(kU64);
  }
};

// Whether an address means the same in every lane.
bool is_common(Space space) { return space != Space::kLocal && space != Space::kGeneric; }

Action load(Decoder& d) {
  d.has("nc");  // Promises that nothing writes the location.
  Transfer transfer(d);
  std::vector<Operand> results = d.destinations(transfer.type);
  Address address = d.address();
  transfer.finish(d, results.size());
  return [=](Warp& warp) {
    const auto& [semantics, space, has_policy, type, element, size] = transfer;
    Access access = warp.access(semantics.strong ? Mode::kAtomicRead : Mode::kRead);
    Values addresses = address.read(warp);
    std::array<Values, kLongestVector> values;
    for (size_t i = 0; i < results.size(); ++i) values[i] = {};
    const uint8_t* bytes = nullptr;
    for (int previous = -1; int lane : Lanes{warp.active}) {
      // Often every lane reads the same word, and one check does for all.
      if (previous < 0 || addresses[lane] != addresses[previous] || !is_common(space)) {
        bytes = locate(space, addresses[lane], size, size, access, lane);
        if (semantics.strong) semantics.observe(warp, bytes);
      }
      previous = lane;
      for (size_t i = 0; i < results.size(); ++i) {
        values[i][lane] = load_bits(bytes + i * element, element);
      }
    }
    for (size_t i = 0; i < results.size(); ++i) warp.write(results[i], values[i]);
    if (semantics.strong) note_poll(warp, addresses, values[0]);
  };
}

Action store(Decoder& d) {
  Transfer transfer(d);
  Address address = d.address();
  std::vector<Operand> sources = d.sources(transfer.type);
  transfer.finish(d, sources.size());
  return [=](Warp& warp) {
    const auto& [semantics, space, has_policy, type, element, size] = transfer;
    Access access = warp.access(semantics.strong ? Mode::kAtomicWrite : Mode::kWrite);
    Values addresses = address.read(warp);
    std::array<Values, kLongestVector> values;
    for (size_t i = 0; i < sources.size(); ++i) values[i] = warp.read(sources[i]);
    for (int lane : Lanes{warp.active}) {
      uint8_t* bytes = locate(space, addresses[lane], size, size, access, lane);
      for (size_t i = 0; i < sources.size(); ++i) {
        std::memcpy(bytes + i * element, &values[i][lane], element);
      }
      if (semantics.strong) semantics.publish(warp, bytes, false);
    }
    warp.grid().note_progress();
  };
}

// A store into another block's shared memory, which completes on an mbarrier there.
Action store_async(Decoder& d) {
  d.require({"mbarrier::complete_tx::bytes"});
  Transfer transfer(d);
  if (transfer.space != Space::kCluster) d.refuse("this state space");
  Address address = d.address();
  std::vector<Operand> sources = d.sources(transfer.type);
  Address barrier_address = d.address();
  transfer.finish(d, sources.size());
  return [=](Warp& warp) {
    Values addresses = address.read(warp), barriers = barrier_address.read(warp);
    for (int lane : Lanes{warp.active}) {
      Mbarrier& barrier = Mbarrier::at(warp, barriers[lane]);
      uint8_t* bytes = locate(Space::kCluster, addresses[lane], transfer.size, transfer.size,
                              barrier.start_copy(warp));
      for (const Operand& source : sources) {
        std::memcpy(bytes, &warp.read(source)[lane], transfer.element);
        bytes += transfer.element;
      }
      barrier.complete_bytes(transfer.size);
    }
    warp.tick();
  };
}

// A prefetch has no effect that a kernel can see, and does not fault.
Action prefetch(Decoder& d) {
  d.space();
  d.one_of({"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"});
  d.address();
  return [](Warp&) {};
}

Action create_cache_policy(Decoder& d) {
  d.require({"b64"});
  while (!d.prefixed("L2::evict_").empty()) continue;
  Operand policy = d.destination(kU64);
  if (d.more()) d.source(kFloat);
  return [=](Warp& warp) { warp.fill(policy, 0); };
}

}  // namespace

InstructionTable load_store_instructions() {
  return {
      {"createpolicy.fractional", create_cache_policy},
      {"ld", load},
      {"prefetch", prefetch},
      {"st", store},
      {"st.async", store_async},
  };
}

}  // namespace simulator
