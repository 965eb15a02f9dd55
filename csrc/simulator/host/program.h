// A compiled kernel as it ships: the object with its host launcher, and the PTX beside it.
#pragma once

#include "host/object.h"
#include "machine/grid.h"

namespace simulator {

class Program {
 public:
  Program(std::string_view object, const std::string& symbol, std::string_view ptx);

  // Calls the launcher with (stream, SM count, each buffer's address, each word), then runs the
  // kernels that it launched, in order.
  void run(std::span<Buffer> buffers, std::span<const int32_t> words, const Settings& settings,
           Report& report) const;

 private:
  std::map<std::string, Kernel> kernels_;
  int compute_capability_;
  HostObject object_;
  void* entry_;
};

}  // namespace simulator
