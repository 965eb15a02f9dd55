// An mbarrier: phases, pending arrivals, transaction counts, and the clocks that it carries.
#pragma once

#include "machine/warp.h"

namespace simulator {

class Mbarrier {
 public:
  // Initialises the barrier at a shared::cluster address of the warp's own block.
  static void create(Warp& warp, uint64_t address, int64_t count);
  static void destroy(Warp& warp, uint64_t address);
  // The barrier at a shared::cluster address. Fails unless its initialisation is ordered before.
  static Mbarrier& at(Warp& warp, uint64_t address);

  Mbarrier(Block& block, uint32_t offset, int count);

  Block& block() const { return block_; }
  uint32_t phase() const { return phase_; }

  // The next phase's observers will know all that `clock` knows.
  void publish(const Clock& clock);
  void arrive(int64_t count);
  void expect_bytes(int64_t bytes);
  void complete_bytes(int64_t bytes);

  // A copy into shared memory that completes with the current phase.
  Access start_copy(const Warp& warp);

  // Whether the phase of this parity is over. If so the warp learns what it published.
  bool observe(Warp& warp, uint32_t parity);
  std::string describe() const;

 private:
  void finish_phase_if_complete();
  void check_observers() const;
  void check_follows(const Clock& clock, const Clock& phase_end, const char* risk) const;

  Block& block_;
  uint32_t offset_;
  Agent copies_ = kPriorGrid;  // Until the first copy.
  int count_;
  int64_t pending_;
  int64_t bytes_ = 0;
  uint32_t phase_ = 0;
  Clock gathered_;
  Clock completed_;
  Clock completed_before_;
  std::map<Agent, Stamp> observers_;  // Of the last complete phase.
};

}  // namespace simulator
