// Races in global memory, within a launch. Inputs are never written, and so need no record.
#pragma once

#include <span>
#include <unordered_map>

#include "machine/memory.h"

namespace simulator {

class Cluster;

class GlobalShadow {
 public:
  explicit GlobalShadow(std::span<const Buffer> buffers);

  // Fails unless every conflicting access to these bytes of an array happens before this one.
  void touch(size_t array, size_t offset, size_t size, const Access& access);

  // All that the warp knows, in a form that means something to another cluster.
  GridClock known_to(const Warp& warp, bool fences_proxy = false) const;

  // What each location carries from a release to an acquire, at the scope of the GPU.
  std::unordered_map<const void*, GridClock> released;

 private:
  static constexpr size_t kCellBytes = 16;
  static constexpr size_t kPageCells = 4096;
  using Link = uint32_t;  // An index into `records_`. Zero ends a list.
  using Page = std::array<Link, kPageCells>;

  // An agent, which may belong to a cluster that has exited.
  struct Owner {
    int cluster;
    Agent agent;
    Unit unit;
    std::string name;
  };

  // A cell has a list of these: the last write to each of its bytes, and the accesses since.
  struct Record {
    const Instruction* instruction;
    uint32_t epoch;
    GridAgent agent;
    Link next;
    uint16_t bytes;
    Mode mode;
  };

  GridAgent number_of(const Access& access);
  Link& list_of(size_t array, size_t cell);
  void touch_cell(size_t array, size_t cell, Record now, const Access& access);
  Hazard hazard(const Record& before, const Access& access) const;

  std::vector<Owner> owners_;
  std::vector<std::vector<std::unique_ptr<Page>>> pages_;  // Of each array, made on first use.
  std::vector<Record> records_{1};
};

}  // namespace simulator
