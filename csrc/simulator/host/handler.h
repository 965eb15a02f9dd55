// The XLA FFI handler that runs a kernel in the simulator.
#pragma once

namespace simulator {

void* ffi_handler();

}  // namespace simulator
