// The XLA FFI handler that runs a kernel in the simulator.
#pragma once

namespace simulator {

void* cpu_handler();
void* gpu_handler();  // Only explains that the arrays are in the wrong place.

}  // namespace simulator
