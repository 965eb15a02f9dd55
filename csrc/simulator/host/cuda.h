// Stands in for the few CUDA functions that a launcher calls, and collects its launches.
#pragma once

#include "host/object.h"
#include "machine/grid.h"

namespace simulator {

// While one lives, it answers this thread's calls to those functions.
class FakeCuda {
 public:
  FakeCuda(const std::map<std::string, Kernel>& kernels, int compute_capability, int sm_count);
  ~FakeCuda();

  static const HostObject::Imports& functions();

  // Calls a function of the object that takes pointers to its arguments and then to its status.
  void call(void* function, std::vector<void*> arguments);

  const std::map<std::string, Kernel>& kernels;
  const int compute_capability;
  const int sm_count;
  std::vector<Launch> launches;
  std::string error;  // No exception may unwind through the launcher.
};

}  // namespace simulator
