#include "host/cuda.h"

#include "instructions/tensor_map.h"

namespace simulator {
namespace {

thread_local FakeCuda* current = nullptr;

constexpr int kSuccess = 0;
constexpr int kInvalidValue = 1;

// The layouts of cudaLaunchAttribute and cudaLaunchConfig_t.
struct LaunchAttribute {
  enum Id : int {
    kCooperative = 2,
    kClusterSize = 4,
    kClusterScheduling = 5,
    kProgrammaticSerialization = 6,
    kPriority = 8
  };
  Id id;
  alignas(8) uint32_t value[16];
};

struct LaunchConfig {
  Dim3 blocks;
  Dim3 threads;
  size_t dynamic_shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};

template <class... Parts>
int refuse(const Parts&... parts) {
  current->error = text(parts...);
  return kInvalidValue;
}

// The object's cubin, and the limits that the launcher raises for it, are of no use here.
int accept() { return kSuccess; }

int get_device(int* device) {
  *device = 0;
  return kSuccess;
}

int get_device_attribute(int* value, int attribute, int) {
  const std::map<int, int> attributes = {
      {16, current->sm_count},
      {75, current->compute_capability / 10},
      {76, current->compute_capability % 10},
      {81, kSharedCapacity},
      {97, kSharedCapacity - kReservedSharedBytes},
  };
  if (!attributes.contains(attribute)) {
    return refuse("device attribute ", attribute, " is not modelled");
  }
  *value = attributes.at(attribute);
  return kSuccess;
}

int get_kernel(const Kernel** kernel, void*, const char* name) {
  if (!current->kernels.contains(name)) return refuse("the PTX has no kernel ", name);
  *kernel = &current->kernels.at(name);
  return kSuccess;
}

int get_kernel_attribute(int* value, int attribute, const Kernel* kernel, int) {
  constexpr int kStaticSharedBytes = 1;
  if (attribute != kStaticSharedBytes) {
    return refuse("kernel attribute ", attribute, " is not modelled");
  }
  *value = kernel->dynamic_shared_start - kReservedSharedBytes;
  return kSuccess;
}

int encode_tensor_map(void* descriptor, int type, uint32_t rank, uint64_t base,
                      const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                      const uint32_t* steps, int interleave, int swizzle, int /*l2_promotion*/,
                      int fills_with_nan) {
  if (interleave || fills_with_nan || std::count(steps, steps + rank, 1u) != rank) {
    return refuse(
        "a TMA descriptor that interleaves, skips elements or fills with NaN is not modelled");
  }
  try {
    write_tensor_map({type, base, {sizes, rank}, strides, box, swizzle}, descriptor);
  } catch (const Finding& finding) {
    return refuse(finding.what());
  }
  return kSuccess;
}

int launch_kernel(const LaunchConfig* config, const Kernel* kernel, void** parameters) {
  Launch launch{kernel, config->blocks, config->threads};
  launch.dynamic_shared_bytes = config->dynamic_shared_bytes;
  if (kernel->directives.contains("reqnctapercluster")) {
    std::ranges::copy(kernel->directives.at("reqnctapercluster"), launch.cluster.begin());
  }
  for (const auto& [id, value] : std::span(config->attributes, config->attribute_count)) {
    if (id == LaunchAttribute::kClusterSize) {
      launch.cluster = {value[0], value[1], value[2]};
    } else if (id == LaunchAttribute::kProgrammaticSerialization) {
      launch.overlaps_prior_grid = value[0];
    } else if (id != LaunchAttribute::kClusterScheduling && id != LaunchAttribute::kPriority &&
               (id != LaunchAttribute::kCooperative || value[0])) {
      return refuse("launch attribute ", int{id}, " is not modelled");
    }
  }
  launch.constants = kernel->constants;
  for (auto [offset, size] : kernel->parameters) {
    std::memcpy(&launch.constants[offset], *parameters++, size);
  }
  current->launches.push_back(std::move(launch));
  return kSuccess;
}

}  // namespace

FakeCuda::FakeCuda(const std::map<std::string, Kernel>& loaded, int capability, int sms)
    : kernels(loaded), compute_capability(capability), sm_count(sms) {
  current = this;
}

FakeCuda::~FakeCuda() { current = nullptr; }

const HostObject::Imports& FakeCuda::functions() {
  auto address = [](auto* function) { return reinterpret_cast<void*>(function); };
  static const HostObject::Imports imports = {
      {"_cuKernelGetAttribute", address(get_kernel_attribute)},
      {"_cuTensorMapEncodeTiled", address(encode_tensor_map)},
      {"_cudaDeviceGetAttribute", address(get_device_attribute)},
      {"_cudaFuncSetAttribute", address(accept)},
      {"_cudaGetDevice", address(get_device)},
      {"_cudaKernelSetAttributeForDevice", address(accept)},
      {"_cudaLaunchKernelEx", address(launch_kernel)},
      {"_cudaLibraryGetKernel", address(get_kernel)},
      {"_cudaLibraryLoadData", address(accept)},
      {"cuda_dialect_assert_success", address(accept)},  // A failure is in `error` already.
  };
  return imports;
}

void FakeCuda::call(void* function, std::vector<void*> arguments) {
  int status = kSuccess;
  arguments.push_back(&status);
  reinterpret_cast<void (*)(void**)>(function)(arguments.data());
  if (!error.empty()) fail(error);
  if (status != kSuccess) fail("the kernel's launcher returned CUDA error ", status);
}

}  // namespace simulator
