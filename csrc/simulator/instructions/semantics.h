// The modifiers that memory instructions share: ordering, scope, cache hints and reductions.
#pragma once

#include "instructions/decoder.h"

namespace simulator {

struct Semantics {
  bool strong;  // Meant to be seen by other threads as it happens.
  bool acquires;
  bool releases;
  bool reaches_grid;  // Whether its scope is wider than a cluster.

  explicit Semantics(Decoder& d) {
    std::string_view order =
        d.option({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
    std::string_view scope = d.option({"cta", "cluster", "gpu", "sys"});
    reaches_grid = scope != "cta" && scope != "cluster";
    strong = !order.empty() && order != "weak";
    acquires = order == "acquire" || order == "acq_rel";
    releases = order == "release" || order == "acq_rel";
  }

  // After a strong read of `location`.
  void observe(Warp& warp, const void* location) const {
    if (acquires) warp.clock.join(warp.cluster().released[location]);
    if (!reaches_grid) return;
    const auto& released = warp.grid().global_shadow.released;
    if (auto found = released.find(location); found != released.end()) {
      (acquires ? warp.clock.grid : warp.for_next_fence).join(found->second);
    }
  }

  // After a strong write. An atomic passes on what earlier writes released, and a store does not.
  void publish(Warp& warp, const void* location, bool is_atomic) const {
    GlobalShadow& shadow = warp.grid().global_shadow;
    if (!is_atomic) {
      shadow.released.erase(location);
      warp.cluster().released.erase(location);
    }
    if (reaches_grid && (releases || warp.at_last_fence)) {
      shadow.released[location].join(releases ? shadow.known_to(warp) : warp.at_last_fence);
    }
    if (releases) warp.release_to(warp.cluster().released[location]);
  }
};

// Hints change where data is cached, never its value. Returns whether a policy operand follows.
inline bool take_cache_hints(Decoder& d) {
  bool has_policy = d.has("L2::cache_hint");
  d.option({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.option({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last",
            "L1::no_allocate"});
  d.option({"L2::evict_normal", "L2::evict_first", "L2::evict_last"});
  d.option({"L2::64B", "L2::128B", "L2::256B"});
  return has_policy;
}

// A warp that reads the same values here again is probably spinning, and gives way to the others.
inline void note_poll(Warp& warp, const Values& addresses, const Values& values) {
  uint64_t digest = 0;
  for (int lane : Lanes{warp.active})
    digest = (digest * 1000003 + addresses[lane]) * 1000003 + values[lane];
  if (!warp.polled_before(digest)) return warp.grid().note_progress();
  int lane = *Lanes{warp.active};
  warp.yield_after_failed_poll([address = addresses[lane], value = values[lane]] {
    return text("spin on ", describe_address(address), ", which holds ", value);
  });
}

inline uint64_t load_bits(const uint8_t* bytes, size_t size) {
  uint64_t value = 0;
  std::memcpy(&value, bytes, size);
  return value;
}

// The new value of a location, from its old value and the operand.
using Reduction = std::function<uint64_t(uint64_t, uint64_t)>;
Reduction reduction(std::string_view operation, Type type);

}  // namespace simulator
