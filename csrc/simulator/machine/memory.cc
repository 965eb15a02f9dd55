#include "machine/memory.h"

#include "machine/grid.h"

namespace simulator {
namespace {

constexpr uint64_t kFirstBuffer = 0x7000'0000'0000;
constexpr uint64_t kBufferSpacing = uint64_t{1} << 37;

bool fits(uint64_t offset, size_t size, size_t capacity) {
  return offset <= capacity && size <= capacity - offset;
}

void check_grid_dependency(const Buffer& buffer, size_t index, const Access& access) {
  const Grid& grid = access.warp->grid();
  if (!grid.launch.overlaps_prior_grid || access.clock->done(kPriorGrid)) return;
  bool conflicts = buffer.prior_grid_wrote || (buffer.prior_grid_read && writes(access.stamp.mode));
  if (conflicts && grid.settings.enforces(Rule::kGridDependency)) {
    fail("race on array ", index, ": the kernel before this one may still be using it, and no ",
         "griddepcontrol.wait orders them", cite(Rule::kGridDependency));
  }
}

uint8_t* locate_global(uint64_t address, size_t size, const Access& access) {
  Grid& grid = access.warp->grid();
  std::span<Buffer> buffers = grid.buffers;
  uint64_t index = (address - kFirstBuffer + kBufferSpacing / 2) / kBufferSpacing;
  if (index >= buffers.size()) {
    fail("out of bounds: global address ", Hex{address}, " is in no array");
  }
  Buffer& buffer = buffers[index];
  uint64_t offset = address - buffer_address(index);
  if (!fits(offset, size, buffer.bytes.size())) {
    fail("out of bounds: ", size, " bytes at offset ", static_cast<int64_t>(offset), " of array ",
         index, ", which has ", buffer.bytes.size(), " bytes");
  }
  check_grid_dependency(buffer, index, access);
  if (writes(access.stamp.mode) && !buffer.writable) fail("write to array ", index, ", an input");
  (writes(access.stamp.mode) ? buffer.written : buffer.read) = true;
  if (buffer.writable && grid.settings.enforces(Rule::kGlobalRaces)) {
    grid.global_shadow.touch(index, offset, size, access);
  }
  return buffer.bytes.data() + offset;
}

uint8_t* locate_shared(Block& block, uint32_t offset, size_t size, const Access& access) {
  if (offset < kReservedSharedBytes || !fits(offset, size, block.shared_end)) {
    fail("out of bounds: ", size, " bytes at ", describe_shared(offset), ", and the block has ",
         block.shared_end - kReservedSharedBytes, " bytes");
  }
  access.warp->grid().report.work.shared_bytes += size;
  if (&block != &access.warp->block) block.note_remote_access(access);
  for (size_t at = offset, end = offset + size; at < end;) {
    size_t first = at % kSharedCellBytes;
    size_t count = std::min(kSharedCellBytes - first, end - at);
    block.storage.shared_shadow.touch(at / kSharedCellBytes, ((1u << count) - 1) << first, access);
    at += count;
  }
  return block.storage.shared.data() + offset;
}

uint8_t* locate_local(uint64_t offset, size_t size, const Access& access, int lane) {
  Warp& warp = access.warp->block.warps[access.warp->index];
  size_t capacity = warp.grid().kernel.local_bytes;
  if (!fits(offset, size, capacity)) {
    fail("out of bounds: ", size, " bytes at offset ", static_cast<int64_t>(offset), " of the ",
         capacity, " bytes of local memory");
  }
  return warp.local_memory.data() + lane * capacity + offset;
}

uint8_t* locate_constant(uint64_t address, size_t size, const Access& access) {
  std::vector<uint8_t>& constants = access.warp->grid().launch.constants;
  if (writes(access.stamp.mode)) fail("write to a parameter or to module data");
  if (!fits(address - kConstantWindow, size, constants.size())) {
    fail("out of bounds: address ", Hex{address}, " is in no parameter");
  }
  return constants.data() + (address - kConstantWindow);
}

bool in_window(uint64_t address, uint64_t window) { return address - window < kWindowBytes; }

}  // namespace

uint64_t buffer_address(size_t index) { return kFirstBuffer + index * kBufferSpacing; }

uint8_t* locate(Space space, uint64_t address, size_t size, size_t alignment, const Access& access,
                int lane) {
  if (address & (alignment - 1)) {
    fail("misaligned access: address ", Hex{address}, " is not a multiple of ", alignment);
  }
  switch (space) {
    case Space::kShared:
    case Space::kCluster: {
      Block& block = access.warp->cluster().block_at(address);
      if (space == Space::kShared && &block != &access.warp->block) {
        fail("out of bounds: shared::cta address ", Hex{address}, " lies in ", block.name());
      }
      return locate_shared(block, shared_offset(address), size, access);
    }
    case Space::kLocal:
      return locate_local(address, size, access, lane);
    case Space::kConstant:
      return locate_constant(address, size, access);
    case Space::kGeneric:
      if (in_window(address, kSharedWindow)) {
        return locate(Space::kCluster, address - kSharedWindow, size, alignment, access);
      }
      if (in_window(address, kLocalWindow)) {
        return locate_local(address - kLocalWindow, size, access, lane);
      }
      break;
    case Space::kGlobal:
      break;
  }
  if (in_window(address, kConstantWindow)) return locate_constant(address, size, access);
  return locate_global(address, size, access);
}

std::string describe_shared(uint32_t offset) {
  return text("shared memory offset ", int64_t{offset} - int64_t{kReservedSharedBytes});
}

std::string describe_address(uint64_t address) {
  if (address < kFirstBuffer) return describe_shared(shared_offset(address));
  uint64_t from_first = address - kFirstBuffer;
  return text("offset ", from_first % kBufferSpacing, " of array ", from_first / kBufferSpacing);
}

}  // namespace simulator
