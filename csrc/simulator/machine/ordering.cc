#include "machine/ordering.h"

#include "machine/grid.h"

namespace simulator {

void GridClock::merge(const GridClock& other) {
  size_t size = std::max(entries_ ? entries_->size() : 0, other.entries_->size());
  bool ahead = false, behind = false;
  for (GridAgent agent = 0; agent < size; ++agent) {
    Entry mine = (*this)[agent], theirs = other[agent];
    ahead |= mine.done > theirs.done || mine.fenced > theirs.fenced;
    behind |= mine.done < theirs.done || mine.fenced < theirs.fenced;
  }
  if (!ahead) entries_ = other.entries_;
  if (!ahead || !behind) return;
  std::vector<Entry> merged(size);
  for (GridAgent agent = 0; agent < size; ++agent) {
    Entry mine = (*this)[agent], theirs = other[agent];
    merged[agent] = {std::max(mine.done, theirs.done), std::max(mine.fenced, theirs.fenced)};
  }
  *this = GridClock(std::move(merged));
}

const char* missing_wait(Unit unit) {
  switch (unit) {
    case Unit::kThread:
      return "no barrier orders them";
    case Unit::kCpAsync:
      return "no cp.async wait or mbarrier orders them";
    case Unit::kBulkLoad:
      return "no wait on that phase of the copy's mbarrier orders them";
    case Unit::kBulkStore:
      return "no cp.async.bulk.wait_group by the issuing thread orders them";
    case Unit::kBulkWrite:
      return "no cp.async.bulk.wait_group without .read orders them";
    case Unit::kWgmma:
      return "no wgmma.wait_group, with a barrier after it, orders them";
    case Unit::kTensorMma:
      return "no tcgen05.commit, with a wait on its mbarrier, orders them";
    case Unit::kTensorLoad:
      return "no tcgen05.wait::ld, with a barrier after it, orders them";
    case Unit::kTensorStore:
      return "no tcgen05.wait::st, with a barrier after it, orders them";
  }
  return "";
}

namespace {

bool conflict(const Stamp& before, const Stamp& now) {
  return conflict(before.mode, now.mode) &&
         (before.agent != now.agent || before.epoch != now.epoch ||
          before.instruction != now.instruction);
}

Hazard shared_hazard(const Stamp& before, const Access& access) {
  const Stamp& now = access.stamp;
  if (access.clock->done(before.agent) < before.epoch) return {missing_wait(before.unit)};
  if (in_generic_proxy(before.unit) && !in_generic_proxy(now.unit) &&
      access.clock->fenced(before.agent) < before.epoch) {
    const char* reason = "no fence.proxy.async lies between them";
    return writes(before.mode) ? Hazard{reason} : Hazard{reason, Rule::kProxyFenceAfterRead};
  }
  if (!writes(now.mode) && before.layout && now.layout && before.layout != now.layout) {
    return {"they use different swizzles", Rule::kSwizzle};
  }
  return {};
}

Hazard tensor_hazard(const Stamp& before, const Access& access) {
  const Stamp& now = access.stamp;
  if (access.clock->done(before.agent) < before.epoch) {
    if (before.unit == Unit::kTensorLoad &&
        access.warp->grid().settings.enforces(Rule::kTensorLoadWait)) {
      return {missing_wait(before.unit), Rule::kTensorLoadWait};
    }
    if (before.unit != Unit::kTensorMma || before.agent != now.agent) {
      return {missing_wait(before.unit)};
    }
    if (before.layout == now.layout && writes(before.mode) && writes(now.mode)) return {};
    return {"MMAs run in order only when they have the same accumulator and shape",
            Rule::kMmaOrder};
  }
  if (now.unit == Unit::kThread || access.warp->tensor.owns(before.agent)) return {};
  if (before.unit != Unit::kTensorMma && access.clock->fenced(before.agent) < before.epoch) {
    return {"no tcgen05.fence::before_thread_sync follows the earlier one's wait",
            Rule::kTensorFences};
  }
  if (access.warp->tensor.after_fence.done(before.agent) < before.epoch) {
    return {"no tcgen05.fence::after_thread_sync follows the barrier between them",
            Rule::kTensorFences};
  }
  return {};
}

}  // namespace

void Shadow::touch(size_t cell, uint32_t parts, const Access& access) {
  const Stamp& now = access.stamp;
  uint32_t written = 0;
  Record* vacant = nullptr;
  for (Record& record : cells_[cell]) {
    const Stamp& before = record.stamp;
    if (uint32_t common = record.parts & parts) {
      if (writes(before.mode)) written |= common;
      if (conflict(before, now)) check_order(before, access, cell, common);
      bool supersedes =
          now.mode == Mode::kWrite || (before.agent == now.agent && before.mode == now.mode);
      if (supersedes) record.parts ^= common;
    }
    if (!record.parts && !vacant) vacant = &record;
  }
  if (written != parts && (!writes(now.mode) || access.reads_too) &&
      access.warp->grid().settings.enforces(Rule::kUninitialised)) {
    fail("uninitialised read of ", describe(cell, parts & ~written), cite(Rule::kUninitialised));
  }
  if (!vacant) vacant = &add_record(cell);
  vacant->stamp = now;
  vacant->parts = parts;
}

Shadow::Record& Shadow::add_record(size_t cell) {
  constexpr size_t kUsualRecords = 4;
  cells_[cell].reserve(kUsualRecords);
  return cells_[cell].emplace_back();
}

void Shadow::check_order(const Stamp& before, const Access& access, size_t cell,
                         uint32_t parts) const {
  auto [reason, rule] =
      memory_ == Memory::kShared ? shared_hazard(before, access) : tensor_hazard(before, access);
  if (!reason || (rule && !access.warp->grid().settings.enforces(*rule))) return;
  fail(rule == Rule::kSwizzle ? "layout mismatch" : "race", " on ", describe(cell, parts),
       ": this ", verb(access.stamp.mode), " follows a ", verb(before.mode), " by ",
       access.warp->cluster().agents[before.agent].name, ", and ", reason, rule ? cite(*rule) : "",
       "\n  earlier: ", before.instruction->location);
}

void Shadow::forget(size_t first_cell, size_t count) {
  for (size_t cell = first_cell; cell < first_cell + count; ++cell) cells_[cell].clear();
}

std::string Shadow::describe(size_t cell, uint32_t parts) const {
  int part = std::countr_zero(parts);
  if (memory_ == Memory::kShared) return describe_shared(cell * kSharedCellBytes + part);
  return text("tensor memory column ", cell / kWarpsPerGroup, ", lane ",
              cell % kWarpsPerGroup * kLanes + part);
}

}  // namespace simulator
