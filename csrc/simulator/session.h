// What a caller may set before a simulation, and what it learns afterwards.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace simulator {

// Demands that kernels in wide use on real hardware do not all meet, so that each can be relaxed.
enum class Rule {
  kUninitialised,
  kSwizzle,
  kProxyFenceAfterRead,
  kPhaseOverrun,
  kDrainBeforeExit,
  kGridDependency,
  kWarpgroupRegisters,
  kMmaOrder,
  kTensorLoadWait,
  kTensorFences,
  kTensorLanes,
  kCalibratedForms,
  kGlobalRaces,
};

inline constexpr std::string_view kRuleNames[] = {
    "uninitialised",     "swizzle",         "proxy_fence_after_read", "phase_overrun",
    "drain_before_exit", "grid_dependency", "warpgroup_registers",    "mma_order",
    "tcgen05_wait_ld",   "tcgen05_fences",  "tcgen05_lanes",          "calibrated_forms",
    "global_races",
};

inline std::string cite(Rule rule) {
  return " [rule " + std::string(kRuleNames[static_cast<int>(rule)]) + "]";
}

struct Settings {
  int sm_count = 3;
  uint64_t seed = 0;  // Zero runs warps in turn; anything else shuffles them.
  std::bitset<std::size(kRuleNames)> relaxed;
  bool keeps_reports = false;
  std::vector<std::string> traced;  // Prefixes of the opcodes that are recorded as events.

  bool enforces(Rule rule) const { return !relaxed[static_cast<int>(rule)]; }
};

// One traced instruction. It is complete for whoever knows of `epoch` of `agent`.
struct Event {
  std::string opcode;
  int line;
  int launch;
  int cluster;
  int block;
  int warp;
  int column;  // The first tensor memory column that it loads, stores or accumulates in, or -1.
  int agent;
  uint32_t epoch;
  std::vector<uint32_t> known;  // The epoch of each agent that was complete when it started.
};

// A launch, as the host launcher made it.
struct LaunchRecord {
  std::string kernel;
  std::array<uint32_t, 3> blocks, threads, cluster;
  size_t dynamic_shared_bytes;
  std::vector<std::string> parameters;  // The bytes of each.
};

// What the units of all SMs had to do.
struct Work {
  uint64_t tensor_flops = 0;       // Of tcgen05 MMAs.
  uint64_t special_functions = 0;  // One for each lane.
  uint64_t shared_bytes = 0;       // Each instruction's, in whole rows of banks. Not of mbarriers.
};

struct Report {
  Work work;
  std::vector<LaunchRecord> launches;
  uint64_t instructions = 0;
  std::set<std::string> forms;  // The tcgen05 opcodes and descriptor modes that ran.
  std::vector<Event> events;
};

}  // namespace simulator
