#include "instructions/cta_group.h"

namespace simulator {

std::vector<Block*> CtaGroup::blocks(const Warp& warp) const {
  Cluster& cluster = warp.cluster();
  if (cluster.cta_group && cluster.cta_group != size) {
    fail("the kernel has used .cta_group::", cluster.cta_group, ", and may not use another");
  }
  cluster.cta_group = size;
  if (size == 1) return {&warp.block};
  if (cluster.blocks.size() % 2) {
    fail("a cluster of ", cluster.blocks.size(), " cannot be divided into CTA pairs");
  }
  Block& peer = cluster.blocks[warp.block.rank ^ 1];
  if (!peer.live_threads()) fail("the other CTA of the pair, ", peer.name(), ", has exited");
  return {&cluster.blocks[peer.rank & ~1], &cluster.blocks[peer.rank | 1]};
}

void CtaGroup::collectively(Warp& warp, uint64_t operands, std::function<bool()> together,
                            Explanation why) const {
  Block& even = *blocks(warp).front();
  if (size == 1) return warp.block_until(std::move(together), std::move(why));

  std::shared_ptr<Rendezvous> meeting = std::exchange(even.rendezvous, nullptr);
  if (!meeting) {
    meeting = even.rendezvous = std::make_shared<Rendezvous>(&warp, warp.instruction, operands);
    return warp.block_until([meeting] { return meeting->complete; },
                            [] { return "wait for a warp of the other CTA of their pair"; });
  }
  if (&meeting->first->block == &warp.block || meeting->operands != operands ||
      meeting->instruction->opcode != warp.instruction->opcode) {
    fail("this does not match what ", meeting->first->name(), " waits to do with the other CTA of ",
         "its pair\n  earlier: ", meeting->instruction->location);
  }
  warp.block_until([meeting, together] { return meeting->complete = together(); }, std::move(why));
}

}  // namespace simulator
