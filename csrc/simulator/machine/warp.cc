#include "machine/grid.h"

namespace simulator {
namespace {

// A warp gives way after this many instructions, in case it spins on plain loads.
constexpr int kSlice = 100'000;

constexpr uint64_t kBankRowBytes = 128;

const char* stream_name(Unit unit) {
  switch (unit) {
    case Unit::kCpAsync:
      return "a cp.async";
    case Unit::kBulkStore:
    case Unit::kBulkWrite:
      return "a bulk store";
    case Unit::kTensorMma:
      return "a tcgen05.mma";
    case Unit::kTensorLoad:
      return "a tcgen05.ld";
    case Unit::kTensorStore:
      return "a tcgen05.st";
    default:
      return "a wgmma";
  }
}

uint64_t extend(uint64_t value, const Operand& operand) {
  uint64_t sign = operand.is_signed ? uint64_t{1} << (operand.bits - 1) : 0;
  uint64_t mask = ~uint64_t{0} >> (64 - operand.bits);
  return (((value ^ operand.negated) & mask) ^ sign) - sign;
}

}  // namespace

void GroupedStream::commit(LaneMask lanes) {
  for (int lane : Lanes{lanes}) groups[lane].push_back(last_issued[lane]);
}

uint32_t GroupedStream::retire(LaneMask lanes, size_t keep) {
  uint32_t newest = 0;
  for (int lane : Lanes{lanes}) {
    for (auto& pending = groups[lane]; pending.size() > keep; pending.pop_front()) {
      newest = std::max(newest, pending.front());
    }
  }
  return newest;
}

Warp::Warp(Block& owner, int number, Row* registers, LaneMask lanes)
    : block(owner),
      index(number),
      agent(owner.cluster.add_agent(Unit::kThread, name())),
      live(lanes),
      registers_(registers),
      paths_{{0, lanes}} {
  const Kernel& kernel = grid().kernel;
  local_memory.assign(kernel.local_bytes * kLanes, kPoison);
  for (auto [slot, value] : kernel.literals) row(slot).fill(value);
  for (const Preset& preset : kernel.presets) {
    for (int lane : Lanes{kAllLanes}) row(preset.row)[lane] = preset.value(*this, lane);
  }
  tick();
}

Cluster& Warp::cluster() const { return block.cluster; }
Grid& Warp::grid() const { return block.cluster.grid; }
std::string Warp::name() const { return text("warp ", index, " of ", block.name()); }

void Warp::run() {
  try {
    for (Path& path : paths_) {
      instruction = path.waits_at;
      active = path.lanes;
      path.stalled = path.ready && !path.ready();
      if (!path.stalled && path.ready) {
        path.ready = nullptr;
        grid().note_progress();
      }
    }
    merge_paths();
    for (int count = 0; count < kSlice && (path_ = next_path()); ++count) {
      step();
      if (paths_.size() > 1 || !forks_.empty() || !path_->lanes) merge_paths();
    }
  } catch (const Finding& finding) {
    fail(finding.what(), "\n  in ", name(), " at ", instruction->location);
  }
}

Warp::Path* Warp::next_path() {
  Path* lowest = nullptr;
  for (Path& path : paths_) {
    if (!path.stalled && (!lowest || path.position < lowest->position)) lowest = &path;
  }
  return lowest;
}

void Warp::step() {
  Grid& launch = grid();
  instruction = &launch.kernel.instructions[path_->position];
  active = path_->lanes;
  if (instruction->guard) active &= read_predicate(*instruction->guard);
  if (active && !converged()) {
    path_->stalled = true;
    path_->waits_at = instruction;
    path_->why = [] { return "wait for the other lanes of their warp"; };
    return;
  }
  ++path_->position;
  if (!active) return;
  ++launch.report.instructions;
  if (wgmma.awaited < wgmma.issued) check_accumulators();
  Work& work = launch.report.work;
  if (instruction->is_special_function) work.special_functions += std::popcount(active);
  instruction->action(*this);
  work.shared_bytes = (work.shared_bytes + kBankRowBytes - 1) / kBankRowBytes * kBankRowBytes;
  if (!instruction->form.empty()) {
    launch.report.forms.insert(instruction->form);
  } else if (!launch.settings.traced.empty()) {
    trace(access(Mode::kRead).stamp, -1);
  }
}

bool Warp::converged() {
  LaneMask needed = instruction->aligned ? live : 0;
  if (instruction->members) {
    const Row& members = row(instruction->members->row);
    for (int lane : Lanes{active}) needed |= members[lane] & live;
    if (active & ~needed) fail("lanes ", Hex{active & ~needed}, " are not in the member mask");
  }
  if (needed & ~path_->lanes) return false;
  if (needed & ~active) fail("lanes ", Hex{needed & ~active}, " skip a collective instruction");
  return true;
}

// The compiler copies accumulators while their MMA runs, and the assembler removes those copies.
void Warp::check_accumulators() {
  if (instruction->opcode.starts_with("wgmma")) return;
  uint32_t newest = 0;
  for (uint32_t source : instruction->sources) newest = std::max(newest, wgmma.row_epochs[source]);
  if (newest > wgmma.awaited && !instruction->opcode.starts_with("mov.")) {
    fail("race on a register: it is a wgmma's accumulator, and no wgmma.wait_group has covered it");
  }
  for (uint32_t destination : instruction->destinations) wgmma.row_epochs[destination] = newest;
}

void Warp::merge_paths() {
  std::ranges::move(forks_, std::back_inserter(paths_));
  forks_.clear();
  for (auto path = paths_.begin(); path != paths_.end(); ++path) {
    for (auto other = path + 1; other != paths_.end(); ++other) {
      if (path->position != other->position || path->ready || other->ready) continue;
      if (!path->lanes || !other->lanes) continue;
      path->lanes |= std::exchange(other->lanes, 0);
      path->stalled &= other->stalled;
    }
  }
  std::erase_if(paths_, [](const Path& path) { return !path.lanes; });
}

std::vector<std::string> Warp::describe_waits() const {
  std::vector<std::string> waits;
  for (const Path& path : paths_) {
    std::string lanes = path.lanes == kAllLanes ? "" : text("(lanes ", Hex{path.lanes}, ") ");
    const Instruction* at = path.stalled ? path.waits_at : instruction;
    waits.push_back(text(lanes, path.stalled ? path.why() : "loop without any effect",
                         "\n      at ", at->location));
  }
  return waits;
}

void Warp::jump(LaneMask lanes, int target) {
  if (lanes == path_->lanes) {
    path_->position = target;
  } else if (lanes) {
    path_->lanes &= ~lanes;
    forks_.push_back({target, lanes});
  }
}

void Warp::exit_active_lanes() {
  path_->lanes &= ~active;
  live &= ~active;
  for (Path& path : paths_) path.stalled = path.stalled && path.ready;
  grid().note_progress();
  if (!live) block.on_warp_exit(*this);
}

void Warp::block_until(std::function<bool()> ready, Explanation why) {
  grid().note_progress();
  if (ready()) return;
  path_->ready = std::move(ready);
  yield_after_failed_poll(std::move(why));
}

void Warp::yield_after_failed_poll(Explanation why) {
  path_->stalled = true;
  path_->waits_at = instruction;
  path_->why = std::move(why);
}

bool Warp::polled_before(uint64_t observation) {
  auto [last, first_time] = observations_.try_emplace(instruction, observation);
  return std::exchange(last->second, observation) == observation && !first_time;
}

Values Warp::read(const Operand& operand) const {
  Values values;
  const Row& low = row(operand.row);
  if (operand.bits == 64) {
    const Row& high = row(operand.row + 1);
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = low[lane] | uint64_t{high[lane]} << 32;
  } else {
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = extend(low[lane], operand);
  }
  return values;
}

LaneMask Warp::read_predicate(const Operand& operand) const {
  const Row& values = row(operand.row);
  LaneMask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= (values[lane] & 1) << lane;
  return operand.negated ? ~lanes : lanes;
}

uint64_t Warp::read_uniform(const Operand& operand) const {
  Values values = read(operand);
  uint64_t first = values[*Lanes{active}];
  for (int lane : Lanes{active}) {
    if (values[lane] != first) {
      fail("an operand must be the same in all lanes, but is ", Hex{first}, " and, in lane ", lane,
           ", ", Hex{values[lane]});
    }
  }
  return first;
}

void Warp::write_row(uint32_t number, const Row& values) {
  Row& target = row(number);
  if (active == kAllLanes) {
    target = values;
  } else {
    for (int lane : Lanes{active}) target[lane] = values[lane];
  }
}

void Warp::write(const Operand& operand, const Values& values) {
  Row half;
  for (int lane = 0; lane < kLanes; ++lane) half[lane] = extend(values[lane], operand);
  write_row(operand.row, half);
  if (!operand.two_rows) return;
  for (int lane = 0; lane < kLanes; ++lane) half[lane] = extend(values[lane], operand) >> 32;
  write_row(operand.row + 1, half);
}

void Warp::write_predicate(const Operand& operand, LaneMask lanes) {
  Row values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = lanes >> lane & 1;
  write_row(operand.row, values);
}

void Warp::fill(const Operand& operand, uint64_t value) {
  Values values;
  values.fill(value);
  write(operand, values);
}

Access Warp::access(Mode mode) const {
  return {{instruction, clock.done(agent), agent, Unit::kThread, mode}, &clock, this};
}

Access Warp::issue(Stream& stream, Unit unit, Mode mode) {
  if (!stream.issued) {
    stream.agent = cluster().add_agent(unit, text(stream_name(unit), " of ", name()));
  }
  grid().note_progress();
  return {{instruction, ++stream.issued, stream.agent, unit, mode}, &clock, this};
}

void Warp::release_to(Clock& other) {
  other.join(clock);
  tick();
}

// A run of like instructions with no synchronisation between them makes one event.
void Warp::trace(const Stamp& stamp, int column) {
  Report& report = grid().report;
  const std::string& opcode = instruction->opcode;
  auto matches = [&](const std::string& prefix) { return opcode.starts_with(prefix); };
  if (std::ranges::none_of(grid().settings.traced, matches)) return;
  std::vector<uint32_t> known(clock.size());
  for (size_t other = 0; other < known.size(); ++other) known[other] = clock.done(other);
  if (last_event_ >= 0) {
    Event& last = report.events[last_event_];
    if (last.opcode == opcode && last.column == column && last.known == known) {
      last.epoch = stamp.epoch;
      return;
    }
  }
  last_event_ = report.events.size();
  report.events.push_back({opcode, instruction->line, int(report.launches.size()), cluster().number,
                           block.number(), index, column, stamp.agent, stamp.epoch, known});
}

}  // namespace simulator
