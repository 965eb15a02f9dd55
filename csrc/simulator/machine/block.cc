#include <cstdlib>

#include "machine/grid.h"

namespace simulator {
namespace {

Dim3 block_position(const Launch& launch, int cluster, int rank) {
  Dim3 outer = unflatten(cluster, launch.clusters());
  Dim3 position = unflatten(rank, launch.cluster);
  for (int axis = 0; axis < 3; ++axis) position[axis] += outer[axis] * launch.cluster[axis];
  return position;
}

}  // namespace

// A warp touches only its own role's registers, and calloc leaves the other pages unmapped.
Storage::Storage(size_t register_rows)
    : registers(static_cast<Row*>(std::calloc(register_rows + 1, sizeof(Row))), std::free),
      shared_shadow(Shadow::Memory::kShared, kSharedCapacity / kSharedCellBytes),
      tensor_shadow(Shadow::Memory::kTensor, kTensorColumns * kWarpsPerGroup) {
  if (!registers) throw std::bad_alloc();
}

void Barrier::complete_if_full(int live_threads) {
  if (!arrived || arrived < (expected ? expected : live_threads)) return;
  *outcome = {true, votes, voters, std::move(gathered)};
  *this = Barrier();
}

Block::Block(Cluster& owner, int rank_in_cluster, Storage& memories)
    : cluster(owner),
      rank(rank_in_cluster),
      position(block_position(owner.grid.launch, owner.number, rank)),
      storage(memories),
      shared_end(owner.grid.kernel.dynamic_shared_start + owner.grid.launch.dynamic_shared_bytes),
      live_warps_(owner.grid.warps_per_block()) {
  const Grid& grid = cluster.grid;
  storage.shared.assign(shared_end, kPoison);
  storage.shared_shadow.forget(0, (shared_end + kSharedCellBytes - 1) / kSharedCellBytes);
  warpgroups.resize((live_warps_ + kWarpsPerGroup - 1) / kWarpsPerGroup);
  for (int index = 0; index < live_warps_; ++index) {
    int lanes = std::min<int>(kLanes, volume(grid.launch.threads) - index * kLanes);
    Row* registers = &storage.registers[size_t{grid.kernel.rows} * index];
    warps.emplace_back(*this, index, registers, kAllLanes >> (kLanes - lanes));
    warps.back().register_limit = grid.registers_per_thread();
  }
}

int Block::number() const {
  const Dim3& size = cluster.grid.launch.blocks;
  return position[0] + size[0] * (position[1] + size[1] * position[2]);
}

std::string Block::name() const {
  return text("CTA (", position[0], ", ", position[1], ", ", position[2], ")");
}

void Block::on_warp_exit(Warp& warp) {
  --live_warps_;
  for (Barrier& barrier : barriers) barrier.complete_if_full(live_threads());
  if (cluster.barrier_arrivals.contains(&warp) && !cluster.barrier_arrivals[&warp]->complete) {
    cluster.barrier.arrived -= kLanes;
  }
  cluster.barrier.complete_if_full(cluster.live_threads());
  if (!live_warps_) check_exit();
}

void Block::note_remote_access(const Access& access) {
  if (!live_warps_) fail("access to the shared memory of ", name(), ", which has exited");
  auto [last, is_new] = remote_accesses_.insert_or_assign(access.stamp.agent, access.stamp);
  auto is_known = [&](const Warp& warp) { return access.clock->done(warp.agent) > 0; };
  if (is_new && std::ranges::none_of(warps, is_known)) {
    fail("access to the shared memory of ", name(),
         ", which may not have started: no barrier orders them");
  }
}

void Block::check_exit() const {
  if (!tensor_allocations.empty()) {
    fail(name(), " exits without freeing tensor memory column ", tensor_allocations.begin()->first);
  }
  if (!cluster.grid.settings.enforces(Rule::kDrainBeforeExit)) return;
  Clock known;
  for (const Warp& warp : warps) known.join(warp.clock);
  for (const Warp& warp : warps) {
    if (known.done(warp.bulk_stores.agent) >= warp.bulk_stores.issued) continue;
    fail(name(), " exits while ", cluster.agents[warp.bulk_stores.agent].name,
         " may still read its shared memory", cite(Rule::kDrainBeforeExit));
  }
  for (const auto& [agent, stamp] : remote_accesses_) {
    if (known.done(agent) >= stamp.epoch) continue;
    fail(name(), " exits while ", cluster.agents[agent].name, " may still use its shared memory",
         cite(Rule::kDrainBeforeExit), "\n  earlier: ", stamp.instruction->location);
  }
}

Cluster::Cluster(Grid& owner, int index, std::span<Storage> storage) : grid(owner), number(index) {
  add_agent(Unit::kBulkLoad, "the kernel before this one");
  for (size_t rank = 0; rank < storage.size(); ++rank) {
    blocks.emplace_back(*this, rank, storage[rank]);
  }
}

Agent Cluster::add_agent(Unit unit, std::string name) {
  if (agents.size() > std::numeric_limits<Agent>::max()) fail("too many mbarriers to track");
  agents.push_back({unit, std::move(name)});
  return agents.size() - 1;
}

Block& Cluster::block_at(uint64_t shared_address) {
  uint64_t rank = shared_address >> kRankShift;
  if (rank >= volume(grid.launch.cluster)) {
    fail("out of bounds: shared address ", Hex{shared_address}, " is in no block of the cluster");
  }
  return blocks[rank];
}

int Cluster::live_threads() const {
  int threads = 0;
  for (const Block& block : blocks) threads += block.live_threads();
  return threads;
}

}  // namespace simulator
