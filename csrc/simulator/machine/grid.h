// A launch in progress: a grid of clusters of blocks of warps.
#pragma once

#include <memory>
#include <random>

#include "machine/global_shadow.h"
#include "machine/mbarrier.h"
#include "machine/memory.h"
#include "machine/warp.h"

namespace simulator {

using Dim3 = std::array<uint32_t, 3>;

inline uint64_t volume(const Dim3& size) { return uint64_t{size[0]} * size[1] * size[2]; }

inline Dim3 unflatten(uint64_t number, const Dim3& size) {
  return {static_cast<uint32_t>(number % size[0]),
          static_cast<uint32_t>(number / size[0] % size[1]),
          static_cast<uint32_t>(number / size[0] / size[1])};
}

struct Launch {
  const Kernel* kernel;
  Dim3 blocks;
  Dim3 threads;
  Dim3 cluster = {1, 1, 1};
  size_t dynamic_shared_bytes = 0;
  bool overlaps_prior_grid = false;  // Programmatic dependent launch.
  std::vector<uint8_t> constants = {};

  Dim3 clusters() const {
    return {blocks[0] / cluster[0], blocks[1] / cluster[1], blocks[2] / cluster[2]};
  }
};

inline constexpr int kTensorColumns = 512;
inline constexpr int kTensorLanes = 128;

// The memories of one resident block, which the next block takes over.
struct Storage {
  explicit Storage(size_t register_rows);

  std::unique_ptr<Row[], void (*)(void*)> registers;
  std::vector<uint8_t> shared;
  std::vector<float> tensor;  // Column by column.
  Shadow shared_shadow;
  Shadow tensor_shadow;
};

// A named barrier, or the cluster's.
struct Barrier {
  int expected = 0;  // Threads. Zero stands for all that have not exited.
  int arrived = 0;
  int votes = 0;
  int voters = 0;
  Clock gathered;

  struct Outcome {
    bool complete = false;
    int votes = 0;
    int voters = 0;
    Clock clock;
  };
  std::shared_ptr<Outcome> outcome = std::make_shared<Outcome>();

  void complete_if_full(int live_threads);
};

// The four warps of a warpgroup meet at each wgmma.
struct Warpgroup {
  Stream mma;
  int arrived = 0;
  const Instruction* instruction = nullptr;
  std::vector<int> register_limits;  // Of each setmaxnreg so far.
  std::array<size_t, kWarpsPerGroup> register_changes{};
};

// A warp that waits to allocate or free tensor memory with the other CTA of its pair.
struct Rendezvous {
  const Warp* first;
  const Instruction* instruction;
  uint64_t operands;
  bool complete = false;
};

class Block {
 public:
  Block(Cluster& cluster, int rank, Storage& storage);

  Cluster& cluster;
  const int rank;
  const Dim3 position;
  Storage& storage;
  const size_t shared_end;
  std::deque<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<Barrier, 16> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
  int spare_registers = 0;                // Per thread, summed over the warps that gave them up.
  std::map<int, int> tensor_allocations;  // First column, and the number of columns.
  int largest_tensor_allocation = kTensorColumns;  // Zero once the permit is relinquished.
  uint8_t* tensor_address_at = nullptr;    // Where the allocation in progress is to be reported.
  std::shared_ptr<Rendezvous> rendezvous;  // The even block keeps the pair's.

  int number() const;
  std::string name() const;
  int live_threads() const { return live_warps_ * kLanes; }
  void on_warp_exit(Warp& warp);

  // An access to this block's shared memory that is not over just because its own warps are.
  void note_remote_access(const Access& access);

 private:
  void check_exit() const;

  int live_warps_;
  std::map<Agent, Stamp> remote_accesses_;
};

class Cluster {
 public:
  Cluster(Grid& grid, int number, std::span<Storage> storage);

  Grid& grid;
  const int number;
  std::vector<AgentInfo> agents;
  std::deque<Block> blocks;
  Barrier barrier;
  std::map<const Warp*, std::shared_ptr<Barrier::Outcome>> barrier_arrivals;
  std::map<const void*, Clock> released;  // What each location carries from release to acquire.
  int cta_group = 0;                      // Of every tcgen05 instruction so far.

  Agent add_agent(Unit unit, std::string name);
  Block& block_at(uint64_t shared_address);
  int live_threads() const;
};

class Grid {
 public:
  Grid(Launch launch, std::span<Buffer> buffers, const Settings& settings, Report& report);

  Launch launch;
  const Kernel& kernel;
  const std::span<Buffer> buffers;
  const Settings& settings;
  Report& report;
  GlobalShadow global_shadow;
  bool awaited_prior_grid = false;

  void run();

  // Something changed that a waiting warp might see.
  void note_progress() { idle_rounds_ = 0; }

  int warps_per_block() const { return (volume(launch.threads) + kLanes - 1) / kLanes; }
  int registers_per_thread() const;

 private:
  void check_launch() const;
  std::vector<Warp*> live_warps() const;
  [[noreturn]] void report_deadlock() const;

  std::vector<std::unique_ptr<Cluster>> resident_;
  int idle_rounds_ = 0;
};

}  // namespace simulator
