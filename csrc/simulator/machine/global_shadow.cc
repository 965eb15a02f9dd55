#include "machine/global_shadow.h"

#include "machine/grid.h"

namespace simulator {

GlobalShadow::GlobalShadow(std::span<const Buffer> buffers) {
  for (const Buffer& buffer : buffers) {
    pages_.emplace_back(buffer.writable ? buffer.bytes.size() / kCellBytes / kPageCells + 1 : 0);
  }
}

void GlobalShadow::touch(size_t array, size_t offset, size_t size, const Access& access) {
  Record now{access.stamp.instruction, access.stamp.epoch, number_of(access), 0, 0,
             access.stamp.mode};
  for (size_t at = offset, end = offset + size; at < end;) {
    size_t first = at % kCellBytes, count = std::min(kCellBytes - first, end - at);
    now.bytes = ((1u << count) - 1) << first;
    touch_cell(array, at / kCellBytes, now, access);
    at += count;
  }
}

GridClock GlobalShadow::known_to(const Warp& warp, bool fences_proxy) const {
  std::vector<GridClock::Entry> entries(owners_.size());
  for (GridAgent number = 0; number < owners_.size(); ++number) {
    GridClock::Entry& entry = entries[number] = warp.clock.grid[number];
    if (owners_[number].cluster == warp.cluster().number) {
      entry.done = std::max(entry.done, warp.clock.done(owners_[number].agent));
    }
    if (fences_proxy) entry.fenced = entry.done;
  }
  return GridClock(std::move(entries));
}

GridAgent GlobalShadow::number_of(const Access& access) {
  Cluster& cluster = access.warp->cluster();
  AgentInfo& agent = cluster.agents[access.stamp.agent];
  if (!agent.in_grid) {
    agent.in_grid = owners_.size();
    owners_.push_back({cluster.number, access.stamp.agent, agent.unit, agent.name});
  }
  return *agent.in_grid;
}

GlobalShadow::Link& GlobalShadow::list_of(size_t array, size_t cell) {
  std::unique_ptr<Page>& page = pages_[array][cell / kPageCells];
  if (!page) page = std::make_unique<Page>();
  return (*page)[cell % kPageCells];
}

void GlobalShadow::touch_cell(size_t array, size_t cell, Record now, const Access& access) {
  Link& list = list_of(array, cell);
  Link vacant = 0;
  for (Link link = list; link; link = records_[link].next) {
    Record& before = records_[link];
    if (uint16_t common = before.bytes & now.bytes) {
      bool is_same = before.agent == now.agent && before.epoch == now.epoch &&
                     before.instruction == now.instruction;
      auto [reason, rule] =
          !is_same && conflict(before.mode, now.mode) ? hazard(before, access) : Hazard{};
      if (reason && access.warp->grid().settings.enforces(*rule)) {
        size_t offset = cell * kCellBytes + std::countr_zero(common);
        fail("race on ", describe_address(buffer_address(array) + offset), ": this ",
             verb(now.mode), " follows a ", verb(before.mode), " by ", owners_[before.agent].name,
             ", and ", reason, cite(*rule), "\n  earlier: ", before.instruction->location);
      }
      if (now.mode == Mode::kWrite || (before.agent == now.agent && before.mode == now.mode)) {
        before.bytes ^= common;
      }
    }
    if (!before.bytes) vacant = link;
  }
  if (vacant) {
    now.next = records_[vacant].next;
    records_[vacant] = now;
  } else {
    now.next = std::exchange(list, records_.size());
    records_.push_back(now);
  }
}

Hazard GlobalShadow::hazard(const Record& before, const Access& access) const {
  const Owner& owner = owners_[before.agent];
  auto [done, fenced] = access.clock->grid[before.agent];
  bool is_near = owner.cluster == access.warp->cluster().number;
  if (is_near) done = std::max(done, access.clock->done(owner.agent));
  if (done < before.epoch) {
    const char* far = owner.unit == Unit::kBulkWrite
                          ? "no cp.async.bulk.wait_group without .read, then a release and an "
                            "acquire at the GPU's scope, orders them"
                          : "no release and acquire at the GPU's scope orders them";
    return {is_near ? missing_wait(owner.unit) : far, Rule::kGlobalRaces};
  }
  if (in_generic_proxy(owner.unit) && !in_generic_proxy(access.stamp.unit) &&
      fenced < before.epoch) {
    return {"no fence.proxy.async for global memory lies between them",
            writes(before.mode) ? Rule::kGlobalRaces : Rule::kProxyFenceAfterRead};
  }
  return {};
}

}  // namespace simulator
