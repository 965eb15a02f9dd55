// Happens-before, by vector clocks.
//
// Every operation takes effect when it is issued. What makes it asynchronous is its agent: a
// sequence of operations that complete in order, each with a rising epoch. A warp is one agent, and
// so are its TMA stores, its MMAs, or the copies that complete on one mbarrier. A clock says up to
// which epoch each agent's work is known to be complete, and travels through barriers and waits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "machine/kernel.h"
#include "session.h"

namespace simulator {

using Agent = uint16_t;

// The launch before this one. Epoch 1 is its completion.
inline constexpr Agent kPriorGrid = 0;

enum class Unit : uint8_t {
  kThread,
  kCpAsync,
  kBulkLoad,
  kBulkStore,  // Its reads of shared memory.
  kBulkWrite,  // Its writes to global memory, which complete later.
  kWgmma,
  kTensorMma,
  kTensorLoad,
  kTensorStore,
};

inline bool in_generic_proxy(Unit unit) { return unit == Unit::kThread || unit == Unit::kCpAsync; }

// A cluster numbers its own agents, which keeps clocks short. An agent that touches a writable
// array gets a second number, which holds in the whole grid.
using GridAgent = uint32_t;

struct AgentInfo {
  Unit unit;
  std::string name;
  std::optional<GridAgent> in_grid = {};
};

// What is known of accesses to global memory, by the grid's numbers. It changes only at releases,
// acquires and fences, but travels through every barrier, so clocks share one immutable copy.
class GridClock {
 public:
  struct Entry {
    uint32_t done = 0;
    uint32_t fenced = 0;  // Also behind a fence.proxy.async that covers global memory.
  };

  GridClock() = default;
  explicit GridClock(std::vector<Entry> entries)
      : entries_(std::make_shared<const std::vector<Entry>>(std::move(entries))) {}

  explicit operator bool() const { return bool(entries_); }
  Entry operator[](GridAgent agent) const {
    return entries_ && agent < entries_->size() ? (*entries_)[agent] : Entry{};
  }

  void join(const GridClock& other) {
    if (other.entries_ && other.entries_ != entries_) merge(other);
  }

 private:
  void merge(const GridClock& other);

  std::shared_ptr<const std::vector<Entry>> entries_;
};

class Clock {
 public:
  uint32_t done(Agent agent) const { return agent < size() ? entries_[agent].done : 0; }

  // The epochs that are also behind the fence that their unit needs: fence.proxy.async for the
  // generic proxy, tcgen05.fence::before_thread_sync for tensor memory loads and stores.
  uint32_t fenced(Agent agent) const { return agent < size() ? entries_[agent].fenced : 0; }

  size_t size() const { return entries_.size(); }

  void learn(Agent agent, uint32_t epoch) {
    if (agent >= size()) entries_.resize(agent + 1);
    entries_[agent].done = std::max(entries_[agent].done, epoch);
  }

  void fence(Agent agent) {
    if (agent < size()) entries_[agent].fenced = entries_[agent].done;
  }

  // An agent of which `other` knows more, if there is one.
  std::optional<Agent> behind(const Clock& other) const {
    for (size_t agent = 0; agent < other.size(); ++agent) {
      if (done(agent) < other.done(agent)) return agent;
    }
    return std::nullopt;
  }

  // Knows what either clock knew.
  void join(const Clock& other) {
    grid.join(other.grid);
    if (other.size() > size()) entries_.resize(other.size());
    for (size_t i = 0; i < other.size(); ++i) {
      entries_[i].done = std::max(entries_[i].done, other.entries_[i].done);
      entries_[i].fenced = std::max(entries_[i].fenced, other.entries_[i].fenced);
    }
  }

  // Knows what both clocks knew.
  void meet(const Clock& other) {
    grid = {};
    entries_.resize(std::min(size(), other.size()));
    for (size_t i = 0; i < size(); ++i) {
      entries_[i].done = std::min(entries_[i].done, other.entries_[i].done);
      entries_[i].fenced = std::min(entries_[i].fenced, other.entries_[i].fenced);
    }
  }

  GridClock grid;

 private:
  struct Entry {
    uint32_t done = 0;
    uint32_t fenced = 0;
  };
  std::vector<Entry> entries_;
};

enum class Mode : uint8_t {
  kRead,
  kWrite,
  kAtomicRead,  // Atomic accesses do not race with each other.
  kAtomicWrite,
};

inline bool writes(Mode mode) { return mode == Mode::kWrite || mode == Mode::kAtomicWrite; }
inline bool is_atomic(Mode mode) { return mode == Mode::kAtomicRead || mode == Mode::kAtomicWrite; }
inline bool conflict(Mode a, Mode b) {
  return (writes(a) || writes(b)) && !(is_atomic(a) && is_atomic(b));
}
inline const char* verb(Mode mode) { return writes(mode) ? "write" : "read"; }

// Why two conflicting accesses are not ordered.
struct Hazard {
  const char* reason = nullptr;
  std::optional<Rule> rule = {};
};

const char* missing_wait(Unit unit);  // The reason, if the earlier one was by this unit.

// One operation, as memory remembers it.
struct Stamp {
  const Instruction* instruction;
  uint32_t epoch;
  Agent agent;
  Unit unit;
  Mode mode;
  uint32_t layout = 0;  // In shared memory the swizzle; in tensor memory an MMA's accumulator.
};

// An operation in progress, and what its issuer knows.
struct Access {
  Stamp stamp;
  const Clock* clock;
  const Warp* warp;
  bool reads_too = false;  // A write that adds to what was there.
};

// The last write to each part of a memory, and the reads since. A cell has up to 32 parts: 16 bytes
// of shared memory, or one column of 32 lanes of tensor memory.
class Shadow {
 public:
  enum class Memory { kShared, kTensor };

  Shadow(Memory memory, size_t cells) : memory_(memory), cells_(cells) {}

  // Fails unless every conflicting access to these parts happens before this one.
  void touch(size_t cell, uint32_t parts, const Access& access);
  void forget(size_t first_cell, size_t count);

 private:
  struct Record {
    Stamp stamp;
    uint32_t parts;
  };

  Record& add_record(size_t cell);
  void check_order(const Stamp& before, const Access& access, size_t cell, uint32_t parts) const;
  std::string describe(size_t cell, uint32_t parts) const;

  Memory memory_;
  std::vector<std::vector<Record>> cells_;
};

}  // namespace simulator
