#include "machine/grid.h"

namespace simulator {
namespace {

// A wait may take several rounds to notice a change, as when lanes must first meet again.
constexpr int kIdleRoundsOfDeadlock = 64;

constexpr int kRegistersPerSm = 65536;
constexpr int kMostRegistersPerThread = 248;

std::string describe(const Dim3& size) {
  return text("(", size[0], ", ", size[1], ", ", size[2], ")");
}

// Lists the warps that wait for the same thing together.
std::string describe_waits(const Block& block) {
  std::vector<std::pair<std::string, std::string>> groups;
  for (const Warp& warp : block.warps) {
    for (const std::string& wait : warp.describe_waits()) {
      auto group = std::ranges::find(groups, wait, [](const auto& entry) { return entry.first; });
      if (group == groups.end()) {
        groups.emplace_back(wait, text(warp.index));
      } else {
        group->second += text(", ", warp.index);
      }
    }
  }
  std::string lines = text("\n  ", block.name(), groups.empty() ? " has exited" : ":");
  for (const auto& [wait, warps] : groups) lines += text("\n    warps ", warps, " ", wait);
  return lines;
}

}  // namespace

Grid::Grid(Launch to_run, std::span<Buffer> arrays, const Settings& chosen, Report& findings)
    : launch(std::move(to_run)),
      kernel(*launch.kernel),
      buffers(arrays),
      settings(chosen),
      report(findings),
      global_shadow(arrays) {
  check_launch();
}

void Grid::check_launch() const {
  auto within = [](const Dim3& size, const Dim3& limit) {
    return volume(size) > 0 && size[0] <= limit[0] && size[1] <= limit[1] && size[2] <= limit[2];
  };
  if (!within(launch.blocks, {0x7fffffff, 65535, 65535})) {
    fail("cannot launch a grid of ", describe(launch.blocks), " blocks");
  }
  if (!within(launch.threads, {1024, 1024, 64}) || volume(launch.threads) > 1024) {
    fail("cannot launch blocks of ", describe(launch.threads), " threads");
  }
  if (!within(launch.cluster, launch.blocks) || volume(launch.cluster) > 16 ||
      volume(launch.clusters()) * volume(launch.cluster) != volume(launch.blocks)) {
    fail("cannot divide ", describe(launch.blocks), " blocks into clusters of ",
         describe(launch.cluster));
  }
  if (auto required = kernel.directives.find("reqntid"); required != kernel.directives.end()) {
    if (!std::equal(required->second.begin(), required->second.end(), launch.threads.begin())) {
      fail("the kernel was not compiled for blocks of ", describe(launch.threads), " threads");
    }
  }
  size_t shared = kernel.dynamic_shared_start + launch.dynamic_shared_bytes;
  if (shared > kSharedCapacity) {
    fail("a block needs ", shared - kReservedSharedBytes, " bytes of shared memory, and may have ",
         kSharedCapacity - kReservedSharedBytes);
  }
}

// A kernel that uses setmaxnreg starts with as many registers as its launch bounds allow.
int Grid::registers_per_thread() const {
  int warps = (warps_per_block() + kWarpsPerGroup - 1) / kWarpsPerGroup * kWarpsPerGroup;
  int share = kRegistersPerSm / (warps * kLanes * std::max(1, kernel.directive("minnctapersm", 1)));
  return std::min(share, kernel.directive("maxnreg", kMostRegistersPerThread)) / 8 * 8;
}

std::vector<Warp*> Grid::live_warps() const {
  std::vector<Warp*> warps;
  for (const auto& cluster : resident_) {
    if (!cluster) continue;
    for (Block& block : cluster->blocks) {
      for (Warp& warp : block.warps) {
        if (warp.live) warps.push_back(&warp);
      }
    }
  }
  return warps;
}

// Clusters start in order, each as soon as one before it has left room.
void Grid::run() {
  size_t cluster_size = volume(launch.cluster);
  size_t total = volume(launch.clusters());
  size_t room = size_t(settings.sm_count) * kernel.directive("minnctapersm", 1) / cluster_size;
  resident_.resize(std::clamp<size_t>(room, 1, total));
  std::vector<Storage> storage;
  while (storage.size() < resident_.size() * cluster_size) {
    storage.emplace_back(size_t{kernel.rows} * warps_per_block());
  }
  std::mt19937_64 random(settings.seed);
  for (size_t started = 0;; ++idle_rounds_) {
    for (size_t slot = 0; slot < resident_.size(); ++slot) {
      std::unique_ptr<Cluster>& cluster = resident_[slot];
      if (cluster && !cluster->live_threads()) cluster.reset();
      if (cluster || started == total) continue;
      auto memories = std::span(storage).subspan(slot * cluster_size, cluster_size);
      cluster = std::make_unique<Cluster>(*this, started++, memories);
    }
    std::vector<Warp*> warps = live_warps();
    if (warps.empty()) return;
    if (idle_rounds_ > kIdleRoundsOfDeadlock) report_deadlock();
    if (settings.seed) {
      std::ranges::shuffle(warps, random);
      if (idle_rounds_ < 2) warps.resize(1 + random() % warps.size());
    }
    for (Warp* warp : warps) warp->run();
  }
}

void Grid::report_deadlock() const {
  std::string message = "deadlock: no warp can go on";
  for (const auto& cluster : resident_) {
    if (!cluster) continue;
    for (const Block& block : cluster->blocks) message += describe_waits(block);
  }
  fail(message);
}

}  // namespace simulator
