// Address spaces. Every access to global, shared, local or constant memory is checked here.
#pragma once

#include <span>

#include "machine/ordering.h"

namespace simulator {

// What memory holds before it is written: NaN in every float type.
inline constexpr uint8_t kPoison = 0xff;

inline constexpr size_t kSharedCellBytes = 16;
inline constexpr size_t kReservedSharedBytes = 1024;
inline constexpr size_t kSharedCapacity = 228 * 1024;

// A shared address holds its block's rank in the cluster above the offset, as on hardware.
inline constexpr int kRankShift = 24;
inline uint32_t shared_offset(uint64_t address) { return address & ((1 << kRankShift) - 1); }
inline uint64_t shared_address(uint64_t rank, uint32_t offset) {
  return rank << kRankShift | offset;
}

// Where the other spaces appear in the generic one.
inline constexpr uint64_t kWindowBytes = uint64_t{1} << 32;
inline constexpr uint64_t kSharedWindow = 1 * kWindowBytes;
inline constexpr uint64_t kLocalWindow = 2 * kWindowBytes;
inline constexpr uint64_t kConstantWindow = 3 * kWindowBytes;

enum class Space { kGeneric, kGlobal, kShared, kCluster, kLocal, kConstant };

// An array in global memory. Arrays lie far apart, so that no overrun lands in a neighbour.
struct Buffer {
  std::span<uint8_t> bytes;
  bool writable;
  bool prior_grid_wrote = true;
  bool prior_grid_read = true;
  bool written = false;
  bool read = false;
};

uint64_t buffer_address(size_t index);

// The host's copy of `size` bytes at `address`. Only local memory depends on the lane.
uint8_t* locate(Space space, uint64_t address, size_t size, size_t alignment, const Access& access,
                int lane = 0);

std::string describe_shared(uint32_t offset);
std::string describe_address(uint64_t address);  // A global or a shared one.

}  // namespace simulator
