// A warp: its registers, the paths that its lanes are on, and its asynchronous work in flight.
#pragma once

#include <cstring>
#include <deque>
#include <span>

#include "finding.h"
#include "machine/kernel.h"
#include "machine/ordering.h"

namespace simulator {

class Block;
class Cluster;
class Grid;

using Explanation = std::function<std::string()>;

// Asynchronous operations that complete in the order of their issue.
struct Stream {
  Agent agent = kPriorGrid;  // Until the first operation.
  uint32_t issued = 0;
};

// A stream whose operations each thread commits in groups, and awaits by their age.
struct GroupedStream : Stream {
  PerLane<uint32_t> last_issued{};
  PerLane<std::deque<uint32_t>> groups;

  void commit(LaneMask lanes);
  uint32_t retire(LaneMask lanes, size_t keep);  // Returns the newest epoch that is complete.
};

struct TensorCoreState {
  Stream mma;
  Stream loads;
  Stream stores;
  int mma_lane = -1;
  Clock after_fence;  // The warp's clock at its last tcgen05.fence::after_thread_sync.

  bool owns(Agent agent) const { return agent == loads.agent || agent == stores.agent; }

  void fence_before_sync(Clock& clock) const {
    clock.fence(loads.agent);
    clock.fence(stores.agent);
  }
};

struct WgmmaState {
  bool fenced = false;
  uint32_t issued = 0;
  uint32_t awaited = 0;
  std::deque<uint32_t> groups;
  std::vector<uint32_t> row_epochs;  // The MMA that last accumulated in each row of registers.
};

class Warp {
 public:
  Warp(Block& block, int index, Row* registers, LaneMask lanes);

  Block& block;
  const int index;
  const Agent agent;
  LaneMask live;                             // Lanes that have not exited.
  LaneMask active = 0;                       // Lanes that execute the current instruction.
  const Instruction* instruction = nullptr;  // The current one.
  Clock clock;
  std::vector<uint8_t> local_memory;
  int register_limit = 0;
  GroupedStream cp_async;
  GroupedStream bulk_stores;
  GroupedStream bulk_writes;
  GridClock at_last_fence;   // What its relaxed writes release.
  GridClock for_next_fence;  // What its relaxed reads have found, and a fence will acquire.
  WgmmaState wgmma;
  TensorCoreState tensor;

  Cluster& cluster() const;
  Grid& grid() const;
  std::string name() const;

  // Runs until every path waits or has exited.
  void run();
  std::vector<std::string> describe_waits() const;

  Row& row(uint32_t number) const { return registers_[number]; }
  Values read(const Operand& operand) const;
  LaneMask read_predicate(const Operand& operand) const;
  uint64_t read_uniform(const Operand& operand) const;  // Fails if the active lanes disagree.
  void write(const Operand& operand, const Values& values);
  void write_predicate(const Operand& operand, LaneMask lanes);
  void write_row(uint32_t number, const Row& values);
  void fill(const Operand& operand, uint64_t value);

  // What an instruction may do in place of going on to the next.
  void jump(LaneMask lanes, int target);
  void exit_active_lanes();
  void block_until(std::function<bool()> ready, Explanation why);
  void yield_after_failed_poll(Explanation why);
  bool polled_before(uint64_t observation);  // Whether this instruction last saw just the same.

  Access access(Mode mode) const;
  Access issue(Stream& stream, Unit unit, Mode mode);
  void release_to(Clock& other);
  void tick() { clock.learn(agent, clock.done(agent) + 1); }
  void trace(const Stamp& stamp, int column);

 private:
  // Lanes at one place in the program. The lowest runs first, and paths that meet are merged.
  struct Path {
    int position;
    LaneMask lanes;
    bool stalled = false;
    std::function<bool()> ready = {};
    Explanation why = {};
    const Instruction* waits_at = nullptr;
  };

  Path* next_path();
  void step();
  bool converged();
  void check_accumulators();
  void merge_paths();

  Row* registers_;
  std::vector<Path> paths_;
  std::vector<Path> forks_;
  Path* path_ = nullptr;
  std::map<const Instruction*, uint64_t> observations_;
  int last_event_ = -1;
};

}  // namespace simulator
