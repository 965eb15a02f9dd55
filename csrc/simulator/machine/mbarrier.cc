#include "machine/mbarrier.h"

#include "machine/grid.h"

namespace simulator {
namespace {

constexpr int64_t kLargestCount = (1 << 20) - 1;
constexpr size_t kBytes = 8;

// Stands in the barrier's bytes, so that an overwrite shows. It reads as NaN in every float type.
constexpr uint64_t kMarker = 0x7fff'7fff'7fff'7fff;

}  // namespace

void Mbarrier::create(Warp& warp, uint64_t address, int64_t count) {
  if (count < 1 || count > kLargestCount) fail("an mbarrier cannot count ", count, " arrivals");
  uint8_t* bytes = locate(Space::kShared, address, kBytes, kBytes, warp.access(Mode::kWrite));
  std::memcpy(bytes, &kMarker, kBytes);
  uint32_t offset = shared_offset(address);
  warp.block.mbarriers.erase(offset);
  warp.block.mbarriers.try_emplace(offset, warp.block, offset, count);
  warp.grid().note_progress();
}

void Mbarrier::destroy(Warp& warp, uint64_t address) {
  at(warp, address);
  std::memset(locate(Space::kShared, address, kBytes, kBytes, warp.access(Mode::kWrite)), kPoison,
              kBytes);
}

Mbarrier& Mbarrier::at(Warp& warp, uint64_t address) {
  Block& block = warp.cluster().block_at(address);
  uint32_t offset = shared_offset(address);
  auto found = block.mbarriers.find(offset);
  if (found == block.mbarriers.end()) {
    fail("no mbarrier has been initialised at ", describe_shared(offset), " of ", block.name());
  }
  uint8_t* bytes = locate(Space::kCluster, address, kBytes, kBytes, warp.access(Mode::kRead));
  warp.grid().report.work.shared_bytes -= kBytes;  // The number of polls means nothing.
  if (std::memcmp(bytes, &kMarker, kBytes)) {
    fail("the mbarrier at ", describe_shared(offset), " has been overwritten or invalidated");
  }
  return found->second;
}

Mbarrier::Mbarrier(Block& block, uint32_t offset, int count)
    : block_(block), offset_(offset), count_(count), pending_(count) {}

void Mbarrier::publish(const Clock& clock) {
  check_follows(clock, completed_, "this could count towards the phase before");
  gathered_.join(clock);
}

void Mbarrier::arrive(int64_t count) {
  if (count < 1 || count > pending_) fail(count, " arrivals are too many for ", describe());
  pending_ -= count;
  finish_phase_if_complete();
}

void Mbarrier::expect_bytes(int64_t bytes) {
  bytes_ += bytes;
  if (std::abs(bytes_) > kLargestCount) fail("the transaction count overflows in ", describe());
  finish_phase_if_complete();
}

// Hardware completes a copy piece by piece, so a count that is too small ends the phase early.
void Mbarrier::complete_bytes(int64_t bytes) {
  if (pending_ == 0 && bytes > bytes_) {
    fail("wrong transaction count: a copy of ", bytes, " bytes completes on ", describe());
  }
  expect_bytes(-bytes);
}

Access Mbarrier::start_copy(const Warp& warp) {
  if (copies_ == kPriorGrid) {
    copies_ = block_.cluster.add_agent(
        Unit::kBulkLoad,
        text("a copy on the mbarrier at ", describe_shared(offset_), " of ", block_.name()));
  }
  publish(warp.clock);
  return {
      {warp.instruction, phase_ + 1, copies_, Unit::kBulkLoad, Mode::kWrite}, &warp.clock, &warp};
}

bool Mbarrier::observe(Warp& warp, uint32_t parity) {
  if (&warp.block != &block_) fail("a warp cannot wait on an mbarrier of ", block_.name());
  if ((phase_ & 1) == parity) return false;
  check_follows(warp.clock, completed_before_, "this wait could pass two phases early");
  warp.clock.join(completed_);
  observers_.insert_or_assign(warp.agent, warp.access(Mode::kRead).stamp);
  return true;
}

void Mbarrier::finish_phase_if_complete() {
  block_.cluster.grid.note_progress();
  if (pending_ || bytes_) return;
  if (block_.cluster.grid.settings.enforces(Rule::kPhaseOverrun)) check_observers();
  observers_.clear();
  ++phase_;
  pending_ = count_;
  if (copies_ != kPriorGrid) gathered_.learn(copies_, phase_);
  std::swap(completed_before_, completed_);
  completed_ = gathered_;
}

// A wait sees only a parity: had it come after this phase's end, it would have missed its own.
void Mbarrier::check_observers() const {
  for (const auto& [agent, stamp] : observers_) {
    if (gathered_.done(agent) >= stamp.epoch) continue;
    fail("race on ", describe(), ": the phase ends, but nothing orders that after the wait of ",
         block_.cluster.agents[agent].name, " for the phase before, which could miss it",
         cite(Rule::kPhaseOverrun), "\n  earlier: ", stamp.instruction->location);
  }
}

void Mbarrier::check_follows(const Clock& clock, const Clock& phase_end, const char* risk) const {
  std::optional<Agent> agent = clock.behind(phase_end);
  if (!agent || !block_.cluster.grid.settings.enforces(Rule::kPhaseOverrun)) return;
  fail("race on ", describe(), ": ", risk, ", as nothing orders it after the part that ",
       block_.cluster.agents[*agent].name, " had in an earlier phase", cite(Rule::kPhaseOverrun));
}

std::string Mbarrier::describe() const {
  return text("the mbarrier at ", describe_shared(offset_), " (in phase ", phase_, ", with ",
              pending_, " of ", count_, " arrivals and ", bytes_, " bytes to come)");
}

}  // namespace simulator
