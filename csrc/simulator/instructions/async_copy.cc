// cp.async, bulk copies and TMA. The data moves at once; the clocks say when it may be used.
#include "instructions/semantics.h"
#include "instructions/tensor_map.h"

namespace simulator {
namespace {

constexpr size_t kTensorAlignment = 128;

Action cp_async(Decoder& d) {
  d.one_of({"shared", "shared::cta"});
  d.require({"global"});
  bool has_policy = take_cache_hints(d);
  Address to = d.address(), from = d.address();
  size_t size = d.constant();
  if (size != 4 && size != 8 && size != 16) fail("cp.async cannot copy ", size, " bytes");
  std::optional<Operand> valid;
  bool valid_is_predicate = d.next_is_predicate();
  if (d.remaining() > has_policy) valid = d.source(valid_is_predicate ? kPredicate : kU32);
  if (has_policy) d.source(kU64);
  return [=](Warp& warp) {
    Access write = warp.issue(warp.cp_async, Unit::kCpAsync, Mode::kWrite);
    Values targets = to.read(warp), sources = from.read(warp),
           sizes = valid ? warp.read(*valid) : Values{};
    for (int lane : Lanes{warp.active}) {
      size_t count = !valid ? size : valid_is_predicate ? size * !sizes[lane] : sizes[lane];
      if (count > size) fail("the source size ", count, " exceeds the copy's");
      uint8_t* target = locate(Space::kShared, targets[lane], size, size, write);
      std::memset(target, 0, size);
      if (count) {
        std::memcpy(target,
                    locate(Space::kGlobal, sources[lane], count, size, warp.access(Mode::kRead)),
                    count);
      }
      warp.cp_async.last_issued[lane] = write.stamp.epoch;
    }
  };
}

Action commit_group(Decoder&) {
  return [](Warp& warp) { warp.cp_async.commit(warp.active); };
}

Action commit_bulk_group(Decoder&) {
  return [](Warp& warp) {
    warp.bulk_stores.commit(warp.active);
    warp.bulk_writes.commit(warp.active);
  };
}

void retire(Warp& warp, GroupedStream& stream, size_t keep) {
  warp.clock.learn(stream.agent, stream.retire(warp.active, keep));
}

Action wait_group(Decoder& d) {
  return [keep = d.constant()](Warp& warp) { retire(warp, warp.cp_async, keep); };
}

Action wait_bulk_group(Decoder& d) {
  bool only_reads = d.has("read");
  return [only_reads, keep = d.constant()](Warp& warp) {
    retire(warp, warp.bulk_stores, keep);
    if (!only_reads) retire(warp, warp.bulk_writes, keep);
  };
}

Action wait_all(Decoder&) {
  return [](Warp& warp) {
    warp.cp_async.commit(warp.active);
    retire(warp, warp.cp_async, 0);
  };
}

bool lies_in_an_array(uint64_t address, size_t size, std::span<const Buffer> buffers) {
  for (size_t index = 0; index < buffers.size(); ++index) {
    size_t offset = address - buffer_address(index), capacity = buffers[index].bytes.size();
    if (offset < capacity) return size <= capacity - offset;
  }
  return false;
}

// The far side of a bulk copy: a box of a tensor, or plain bytes as a box of one row.
class Region {
 public:
  Region(Space space, uint64_t address, size_t size)
      : space_(space), address_(address), row_bytes_(size) {
    if (size % kChunkBytes) fail("a bulk copy cannot move ", size, " bytes");
  }

  Region(const TensorMap& map, const Coordinates& corner)
      : row_bytes_(map.row_bytes()), map_(map), corner_(corner) {
    if (corner[0] * map.strides[0] % kChunkBytes) {
      fail("misaligned access: a TMA box cannot start at inner coordinate ", corner[0]);
    }
  }

  size_t size() const { return row_bytes_ * (map_ ? map_->rows() : 1); }
  bool is_shared() const { return space_ != Space::kGlobal; }
  const std::optional<TensorMap>& map() const { return map_; }

  // Calls visit(chunk of the tile, far bytes, their count) for each chunk. Clipped ones count 0.
  template <class Visit>
  void for_each_chunk(uint64_t tile, Access near, const Access& far, Visit visit) const {
    if (map_ && tile % kTensorAlignment) {
      fail("misaligned access: a TMA tile at ", describe_address(tile));
    }
    uint32_t width = map_ ? map_->swizzle_width : kChunkBytes;
    near.stamp.layout = width > kChunkBytes ? width : 0;
    bool loads = writes(near.stamp.mode);
    for (size_t row = 0; row * row_bytes_ < size(); ++row) {
      auto [address, first, last] = clip(row);
      if (last - first < row_bytes_) check_clipping(last, loads, far);
      uint8_t* inside =
          first < last ? locate(space_, address, last - first, kChunkBytes, far) : nullptr;
      for (size_t at = 0; at < row_bytes_; at += kChunkBytes) {
        size_t count = at >= first && at < last ? std::min(kChunkBytes, last - at) : 0;
        size_t touched = loads ? kChunkBytes : count;  // A load fills the rest with zeros.
        if (!touched) continue;
        uint32_t offset = swizzle(tile + row * row_bytes_ + at, width);
        uint8_t* chunk = locate(Space::kCluster, offset, touched, kChunkBytes, near);
        visit(chunk, count ? inside + (at - first) : nullptr, count);
      }
    }
  }

 private:
  void check_clipping(size_t last, bool loads, const Access& far) const {
    if (!loads && last % kChunkBytes)
      fail("a TMA store that is clipped inside 16 bytes is not modelled");
    if (loads && !lies_in_an_array(map_->base, map_->zero_fill_reach, far.warp->grid().buffers)) {
      fail("out of bounds: to fill in zeros, a clipped TMA load may read the ",
           map_->zero_fill_reach,
           " bytes from its descriptor's base, and they are not all in an array");
    }
  }

  TensorMap::Span clip(size_t row) const {
    return map_ ? map_->clip(corner_, row) : TensorMap::Span{address_, 0, row_bytes_};
  }

  Space space_ = Space::kGlobal;
  uint64_t address_ = 0;
  size_t row_bytes_;
  std::optional<TensorMap> map_;
  Coordinates corner_{};
};

// The operands that name a Region.
class RegionOperand {
 public:
  RegionOperand(Decoder& d, bool is_tensor, Space space) : space_(space) {
    if (!is_tensor) {
      address_ = d.address();
      return;
    }
    d.has("tile");
    size_t rank = d.one_of({"1d", "2d", "3d", "4d", "5d"})[0] - '0';
    std::tie(address_, coordinates_) = d.tensor_address();
    if (coordinates_.size() != rank) fail("there are ", coordinates_.size(), " coordinates");
  }

  void take_size(Decoder& d) {
    if (coordinates_.empty()) size_ = d.source(kU32);
  }

  Region read(Warp& warp, int lane, bool for_store) const {
    uint64_t address = address_.read(warp)[lane];
    if (coordinates_.empty()) return {space_, address, warp.row(size_.row)[lane]};
    TensorMap map(
        locate(Space::kGeneric, address, TensorMap::kBytes, 64, warp.access(Mode::kRead)));
    if (size_t(map.rank) != coordinates_.size()) fail("the TMA descriptor has rank ", map.rank);
    Coordinates corner{};
    for (int axis = 0; axis < map.rank; ++axis) {
      corner[axis] = int32_t(warp.row(coordinates_[axis].row)[lane]);
      if (for_store && corner[axis] < 0) {
        fail("a TMA store cannot start at coordinate ", corner[axis]);
      }
    }
    return {map, corner};
  }

 private:
  Space space_;
  Address address_ = {};
  std::vector<Operand> coordinates_;
  Operand size_;
};

void load_tile(Warp& warp, const Region& region, uint64_t tile, uint64_t barrier_address,
               int ctas) {
  Mbarrier& barrier = Mbarrier::at(warp, barrier_address);
  if (barrier.block().rank / ctas != warp.cluster().block_at(tile).rank / ctas) {
    fail("a copy and its mbarrier must be in the same ", ctas == 1 ? "block" : "CTA pair");
  }
  Access write = barrier.start_copy(warp), read = write;
  read.stamp.mode = Mode::kRead;
  if (region.is_shared()) {
    if (&barrier.block() == &warp.block) fail("a copy within shared memory must go to another CTA");
    warp.block.note_remote_access(read);
  }
  region.for_each_chunk(tile, write, read, [](uint8_t* chunk, const uint8_t* from, size_t count) {
    std::memset(chunk, 0, kChunkBytes);
    if (count) std::memcpy(chunk, from, count);
  });
  barrier.complete_bytes(region.size());
}

Action bulk_load(Decoder& d, bool is_tensor, Space source_space) {
  d.require({"mbarrier::complete_tx::bytes"});
  int ctas = is_tensor && d.option({"cta_group::1", "cta_group::2"}) == "cta_group::2" ? 2 : 1;
  Address to = d.address();
  RegionOperand from(d, is_tensor, source_space);
  from.take_size(d);
  Address barrier = d.address();
  auto multicast = d.has("multicast::cluster") ? std::optional(d.source(kU16)) : std::nullopt;
  if (take_cache_hints(d)) d.source(kU64);
  return [=](Warp& warp) {
    Values tiles = to.read(warp), barriers = barrier.read(warp);
    for (int lane : Lanes{warp.active}) {
      Region region = from.read(warp, lane, false);
      if (!multicast) load_tile(warp, region, tiles[lane], barriers[lane], ctas);
      // In pairs, each copy of a multicast signals the CTA on the same side as the named mbarrier.
      int side = warp.cluster().block_at(barriers[lane]).rank % ctas;
      for (int rank : Lanes{multicast ? LaneMask(warp.read(*multicast)[lane]) : 0}) {
        load_tile(warp, region, shared_address(rank, shared_offset(tiles[lane])),
                  shared_address(rank / ctas * ctas + side, shared_offset(barriers[lane])), ctas);
      }
    }
    warp.tick();
  };
}

void store_tile(const Region& region, uint64_t tile, const Access& read, const Access& write,
                std::string_view operation, Type type) {
  if (region.map()) type = region.map()->type;
  Reduction reduce = operation.empty() ? nullptr : reduction(operation, type);
  size_t element = type.bits / 8;
  region.for_each_chunk(tile, read, write, [&](const uint8_t* chunk, uint8_t* to, size_t count) {
    if (!reduce) std::memcpy(to, chunk, count);
    for (size_t at = 0; reduce && at < count; at += element) {
      uint64_t result = reduce(load_bits(to + at, element), load_bits(chunk + at, element));
      std::memcpy(to + at, &result, element);
    }
  });
}

Action bulk_store(Decoder& d, bool is_tensor, bool reduces) {
  d.require({"bulk_group"});
  std::string_view operation =
      reduces ? d.one_of({"add", "min", "max", "inc", "dec", "and", "or", "xor"}) : "";
  if (reduces) d.has("noftz");
  Type type = reduces && !is_tensor ? d.type() : kU32;
  RegionOperand to(d, is_tensor, Space::kGlobal);
  Address from = d.address();
  to.take_size(d);
  if (take_cache_hints(d)) d.source(kU64);
  return [=](Warp& warp) {
    // All lanes make one operation: the DSL has a whole warp issue the same store.
    Access read = warp.issue(warp.bulk_stores, Unit::kBulkStore, Mode::kRead);
    Access write =
        warp.issue(warp.bulk_writes, Unit::kBulkWrite, reduces ? Mode::kAtomicWrite : Mode::kWrite);
    Values tiles = from.read(warp);
    for (int lane : Lanes{warp.active}) {
      warp.bulk_stores.last_issued[lane] = read.stamp.epoch;
      warp.bulk_writes.last_issued[lane] = write.stamp.epoch;
      store_tile(to.read(warp, lane, true), tiles[lane], read, write, operation, type);
    }
  };
}

template <bool reduces>
Action bulk_copy(Decoder& d) {
  bool is_tensor = d.has("tensor");
  Space to = d.space(), from = d.space();
  if (to == Space::kGlobal && from == Space::kShared) return bulk_store(d, is_tensor, reduces);
  bool into_shared = to == Space::kShared || to == Space::kCluster;
  if (reduces || !into_shared || from == Space::kGeneric) d.refuse("this direction");
  return bulk_load(d, is_tensor, from);
}

Action bulk_prefetch(Decoder& d) {
  d.require({"L2", "global"});
  RegionOperand(d, d.has("tensor"), Space::kGlobal).take_size(d);
  if (take_cache_hints(d)) d.source(kU64);
  return [](Warp&) {};
}

}  // namespace

InstructionTable async_copy_instructions() {
  return {
      {"cp.async", cp_async},
      {"cp.async.bulk", bulk_copy<false>},
      {"cp.async.bulk.commit_group", commit_bulk_group},
      {"cp.async.bulk.prefetch", bulk_prefetch},
      {"cp.async.bulk.wait_group", wait_bulk_group},
      {"cp.async.commit_group", commit_group},
      {"cp.async.wait_all", wait_all},
      {"cp.async.wait_group", wait_group},
      {"cp.reduce.async.bulk", bulk_copy<true>},
  };
}

}  // namespace simulator
