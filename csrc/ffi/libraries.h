// The few functions that we need from the CUDA driver and the CuTe DSL's runtime library. Both are
// opened on first use, so the extension builds without a CUDA toolkit and imports without a driver.

#ifndef JAX_FA4_CSRC_FFI_LIBRARIES_H_
#define JAX_FA4_CSRC_FFI_LIBRARIES_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace jax_fa4 {

struct Stream;  // CUstream_st

// Every function below throws std::runtime_error, naming what failed and why.

struct Device {
  int sm_count;
  int capability;  // 90 for compute capability 9.0
};

// Whether this thread has a current GPU. XLA sets one while it runs an executable.
bool HasCurrentDevice();
Device CurrentDevice();
void FillBytes(void* device_memory, std::uint8_t value, std::size_t size, Stream* stream);

// Waits for the stream's work. While a command buffer is being recorded, there is none to wait for.
void Finish(Stream* stream);

// Names the runtime library. It has no effect once a kernel has been loaded.
void SetRuntimeLibrary(std::string path);

// A kernel's host launcher, loaded for every GPU of the process and never unloaded.
class Launcher {
 public:
  Launcher(std::string_view symbol, std::string_view object_code);

  // `arguments` points at each of the launcher's arguments.
  void Run(std::vector<void*> arguments) const;

 private:
  void* function_ = nullptr;
};

}  // namespace jax_fa4

#endif  // JAX_FA4_CSRC_FFI_LIBRARIES_H_
