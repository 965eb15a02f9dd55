// Stands in for both the CUDA driver and the DSL's runtime library. It is linked with the real host
// launcher of kernels/axpy.py, and does that kernel's work on the CPU from its launch parameters.

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>

namespace {

struct Matrix {
  float* data;
  std::int32_t rows, columns;
  std::int64_t row_stride;
};

}  // namespace

extern "C" {

// The test sets and reads these.
int mock_capability = 90, mock_sm_count = 132, mock_load_error = 0, mock_launch_error = 0;
int mock_skips_rows = 0, mock_capturing = 0, mock_kernel_error = 0;
std::atomic<int> mock_live_modules = 0, mock_launches = 0;

int cuGetErrorName(int error, const char** name) {
  *name = error == 701 ? "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" : nullptr;
  return *name == nullptr;
}

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

int cuCtxGetDevice(int* device) { return *device = 0; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 16   ? mock_sm_count
           : attribute == 75 ? mock_capability / 10
                             : mock_capability % 10;
  return 0;
}

int cuMemsetD8Async(void* memory, unsigned char value, std::size_t size, void*) {
  std::memset(memory, value, size);
  return 0;
}

int cuStreamIsCapturing(void*, int* status) {
  *status = mock_capturing;
  return 0;
}

int cuStreamSynchronize(void*) { return mock_kernel_error; }

int CuteDSLRT_Module_Create_From_Bytes(void** module, const char* bytes, std::size_t size,
                                       const char**, std::size_t) {
  if (size < 4 || std::memcmp(bytes, "\177ELF", 4) != 0) return 2;
  ++mock_live_modules;
  *module = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return 0;
}

int CuteDSLRT_Module_Get_Function(void** function, void* module, const char* prefix) {
  const void* name = dlsym(module, (std::string(prefix) + "_function_name").c_str());
  if (name == nullptr) return 3;
  *function = dlsym(module, static_cast<const char*>(name));
  return mock_load_error;
}

int CuteDSLRT_Function_Run(void* function, void** arguments, std::size_t count) {
  reinterpret_cast<void (*)(void**)>(function)(arguments);
  return *static_cast<std::int32_t*>(arguments[count - 1]) != 0;
}

int CuteDSLRT_Module_Destroy(void*) {
  --mock_live_modules;
  return 0;
}

const char* CuteDSLRT_GetErrorString(int) { return "mock failure"; }

// Only the launcher's loading code imports these, and the mock never runs it.
void _cuKernelGetAttribute() {}
void _cudaDeviceGetAttribute() {}
void _cudaFuncSetAttribute() {}
void _cudaGetDevice() {}
void _cudaKernelSetAttributeForDevice() {}
void _cudaLibraryGetKernel() {}
void _cudaLibraryLoadData() {}

int _cudaLaunchKernelEx(const void*, const void*, void** parameters) {
  if (mock_launch_error != 0) return mock_launch_error;
  const auto &x = *static_cast<Matrix*>(parameters[0]), &y = *static_cast<Matrix*>(parameters[1]);
  std::int32_t* calls = *static_cast<std::int32_t**>(parameters[2]);
  const float gain = *static_cast<float*>(parameters[3]);
  const std::int32_t offset = *static_cast<std::int32_t*>(parameters[4]);
  for (int row = mock_skips_rows; row < x.rows; ++row) {
    for (int column = 0; column < x.columns; ++column) {
      y.data[row * y.row_stride + column] = gain * x.data[row * x.row_stride + column] + offset;
    }
  }
  calls[0] += 1;
  calls[1] = *static_cast<std::int32_t*>(parameters[5]);
  ++mock_launches;
  return 0;
}

}  // extern "C"
