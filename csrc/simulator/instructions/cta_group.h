// The CTAs on which a tcgen05 instruction acts: the issuer's, or both of a CTA pair.
#pragma once

#include "instructions/decoder.h"

namespace simulator {

class CtaGroup {
 public:
  explicit CtaGroup(Decoder& d) : size(d.one_of({"cta_group::1", "cta_group::2"}).back() - '0') {}

  // The group's blocks, the even one first.
  std::vector<Block*> blocks(const Warp& warp) const;

  // Runs `together` once a warp of each block has issued the instruction with the same `operands`,
  // as soon as it returns true. The ISA says only that the first warp *may* block. So here it does
  // block, which shows a hang, but learns nothing from the other, which shows a race.
  void collectively(Warp& warp, uint64_t operands, std::function<bool()> together,
                    Explanation why = nullptr) const;

  int size;
};

}  // namespace simulator
