// Named barriers, the cluster barrier, and fences.
#include "instructions/semantics.h"

namespace simulator {
namespace {

using Outcome = std::shared_ptr<Barrier::Outcome>;

// Returns what the barrier's current phase will come to.
Outcome arrive(Warp& warp, Barrier& barrier, int live_threads) {
  Outcome outcome = barrier.outcome;
  barrier.arrived += kLanes;
  warp.release_to(barrier.gathered);
  warp.grid().note_progress();
  barrier.complete_if_full(live_threads);
  return outcome;
}

void wait(Warp& warp, Outcome outcome, Explanation why, Action then = nullptr) {
  auto complete = [&warp, outcome, then] {
    if (!outcome->complete) return false;
    warp.clock.join(outcome->clock);
    if (then) then(warp);
    return true;
  };
  warp.block_until(complete, std::move(why));
}

class NamedBarrier {
 public:
  NamedBarrier(Decoder& d, size_t later_operands) : id_(d.source(kU32)) {
    if (d.remaining() > later_operands) threads_ = d.source(kU32);
  }

  Barrier& enter(Warp& warp) const {
    uint64_t id = warp.read_uniform(id_);
    if (id >= warp.block.barriers.size()) fail("there is no named barrier ", id);
    int threads = threads_ ? warp.read_uniform(*threads_) : 0;
    if (threads % kLanes || threads < 0) fail("a barrier cannot count ", threads, " threads");
    Barrier& barrier = warp.block.barriers[id];
    int all = warp.block.warps.size() * kLanes;
    if (barrier.arrived &&
        (barrier.expected ? barrier.expected : all) != (threads ? threads : all)) {
      fail("this warp counts ", threads ? threads : all, " threads on ", describe(warp, barrier));
    }
    barrier.expected = threads;
    return barrier;
  }

  static Explanation explain(const Warp& warp, const Barrier& barrier) {
    return [&warp, &barrier] { return "wait on " + describe(warp, barrier); };
  }

 private:
  static std::string describe(const Warp& warp, const Barrier& barrier) {
    return text("named barrier ", &barrier - warp.block.barriers.data(), ", where ",
                barrier.arrived, " of ",
                barrier.expected ? barrier.expected : warp.block.live_threads(),
                " threads have arrived");
  }

  Operand id_;
  std::optional<Operand> threads_;
};

Action barrier_reduction(Decoder& d) {
  std::string_view operation = d.one_of({"popc", "and", "or"});
  Operand result = d.destination(d.type());
  NamedBarrier named(d, 1);
  return [=, predicate = d.source(kPredicate)](Warp& warp) {
    Barrier& barrier = named.enter(warp);
    barrier.votes += std::popcount(warp.read_predicate(predicate) & warp.active);
    barrier.voters += std::popcount(warp.active);
    Outcome outcome = arrive(warp, barrier, warp.block.live_threads());
    wait(warp, outcome, named.explain(warp, barrier), [=](Warp& woken) {
      int votes = outcome->votes;
      woken.fill(result, operation == "popc" ? votes
                         : operation == "or" ? votes > 0
                                             : votes == outcome->voters);
    });
  };
}

Action named_barrier(Decoder& d) {
  d.has("cta");
  d.has("aligned");
  d.aligned();
  std::string_view kind = d.one_of({"sync", "arrive", "red"});
  if (kind == "red") return barrier_reduction(d);
  return [named = NamedBarrier(d, 0), waits = kind == "sync"](Warp& warp) {
    Barrier& barrier = named.enter(warp);
    Outcome outcome = arrive(warp, barrier, warp.block.live_threads());
    if (waits) wait(warp, outcome, named.explain(warp, barrier));
  };
}

Action cluster_arrive(Decoder& d) {
  d.option({"release", "relaxed"});
  d.has("aligned");
  d.aligned();
  return [](Warp& warp) {
    Cluster& cluster = warp.cluster();
    if (cluster.barrier_arrivals.contains(&warp)) {
      fail("the warp has not waited since its last arrival");
    }
    cluster.barrier_arrivals[&warp] = arrive(warp, cluster.barrier, cluster.live_threads());
  };
}

Action cluster_wait(Decoder& d) {
  d.has("acquire");
  d.has("aligned");
  d.aligned();
  return [](Warp& warp) {
    Cluster& cluster = warp.cluster();
    auto arrival = cluster.barrier_arrivals.extract(&warp);
    if (!arrival) fail("the warp waits on the cluster barrier without having arrived");
    wait(warp, arrival.mapped(), [&cluster] {
      return text("wait on the cluster barrier, where ", cluster.barrier.arrived, " of ",
                  cluster.live_threads(), " threads have arrived");
    });
  };
}

// At the GPU's scope, a fence makes the relaxed reads before it acquire, and the relaxed writes
// after it release. That is followed for global memory only.
Action fence(Decoder& d) {
  bool is_restricted =
      !d.option({"mbarrier_init", "sync_restrict::shared::cta", "sync_restrict::shared::cluster"})
           .empty();
  d.option({"sc", "gl"});
  Semantics semantics(d);
  if (is_restricted || !semantics.reaches_grid) return [](Warp&) {};
  return [semantics](Warp& warp) {
    if (semantics.acquires || !semantics.releases) warp.clock.grid.join(warp.for_next_fence);
    if (semantics.acquires && !semantics.releases) return;
    warp.at_last_fence = warp.grid().global_shadow.known_to(warp);
    warp.tick();
  };
}

Action proxy_fence(Decoder& d) {
  std::string_view space = d.option({"global", "shared::cta", "shared::cluster"});
  return [covers_global = !space.starts_with("shared"),
          covers_shared = space != "global"](Warp& warp) {
    if (covers_global) warp.clock.grid = warp.grid().global_shadow.known_to(warp, true);
    const std::vector<AgentInfo>& agents = warp.cluster().agents;
    for (size_t agent = 0; covers_shared && agent < warp.clock.size(); ++agent) {
      if (in_generic_proxy(agents[agent].unit)) warp.clock.fence(agent);
    }
    warp.tick();
  };
}

}  // namespace

InstructionTable barrier_instructions() {
  return {
      {"bar", named_barrier},
      {"barrier", named_barrier},
      {"barrier.cluster.arrive", cluster_arrive},
      {"barrier.cluster.wait", cluster_wait},
      {"fence", fence},
      {"fence.proxy.async", proxy_fence},
      {"membar", fence},
  };
}

}  // namespace simulator
