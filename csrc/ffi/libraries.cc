#include "libraries.h"

#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace jax_fa4 {
namespace {

class SharedLibrary {
 public:
  SharedLibrary(const std::string& path, const std::string& role)
      : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw std::runtime_error("cannot open " + role + ": " + dlerror());
  }

  template <typename Function>
  Function* Find(const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) throw std::runtime_error(path_ + " has no function " + name);
    return reinterpret_cast<Function*>(address);
  }

 private:
  std::string path_;
  void* handle_;
};

// Values of CUdevice_attribute.
enum Attribute : int { kSmCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76 };

struct Driver {
  using GetErrorName = int(int error, const char** name);
  using GetDevice = int(int* device);
  using GetAttribute = int(int* value, Attribute attribute, int device);
  using Memset = int(void* memory, unsigned char value, std::size_t size, Stream* stream);
  using IsCapturing = int(Stream* stream, int* status);
  using Synchronize = int(Stream* stream);

  // A constructor that throws is tried again by the next caller.
  static const Driver& Get() {
    static const Driver driver;
    return driver;
  }

  void Check(int error, const char* action) const {
    if (error == 0) return;
    const char* name = nullptr;
    const bool known = get_error_name(error, &name) == 0 && name != nullptr;
    throw std::runtime_error(std::string(action) + " failed with CUDA error " +
                             std::to_string(error) + (known ? std::string(", ") + name : ""));
  }

  SharedLibrary library{"libcuda.so.1", "the CUDA driver"};
  GetErrorName* get_error_name = library.Find<GetErrorName>("cuGetErrorName");
  GetDevice* get_device = library.Find<GetDevice>("cuCtxGetDevice");
  GetAttribute* get_attribute = library.Find<GetAttribute>("cuDeviceGetAttribute");
  Memset* memset = library.Find<Memset>("cuMemsetD8Async");
  IsCapturing* is_capturing = library.Find<IsCapturing>("cuStreamIsCapturing");
  Synchronize* synchronize = library.Find<Synchronize>("cuStreamSynchronize");
};

std::mutex runtime_path_mutex;
std::string runtime_path;

std::string RuntimePath() {
  const std::lock_guard lock(runtime_path_mutex);
  if (runtime_path.empty()) {
    throw std::runtime_error(
        "the CuTe DSL's runtime library is missing: install jax-fa4[cuda13] or jax-fa4[cuda12], "
        "or set JAX_FA4_RUNTIME_LIB to the path of libcute_dsl_runtime.so");
  }
  return runtime_path;
}

// The C interface that the DSL declares in CuteDSLRuntime.h.
struct Runtime {
  using Create = int(void** module, const char* bytes, std::size_t size, const char** libraries,
                     std::size_t library_count);
  using GetFunction = int(void** function, void* module, const char* prefix);
  using Run = int(void* function, void** arguments, std::size_t count);
  using Destroy = int(void* module);
  using GetErrorString = const char*(int error);

  static const Runtime& Get() {
    static const Runtime runtime;
    return runtime;
  }

  void Check(int error, const char* action) const {
    if (error != 0) throw std::runtime_error(std::string(action) + " failed: " + describe(error));
  }

  SharedLibrary library{RuntimePath(), "the CuTe DSL's runtime library"};
  Create* create = library.Find<Create>("CuteDSLRT_Module_Create_From_Bytes");
  GetFunction* get_function = library.Find<GetFunction>("CuteDSLRT_Module_Get_Function");
  Run* run = library.Find<Run>("CuteDSLRT_Function_Run");
  Destroy* destroy = library.Find<Destroy>("CuteDSLRT_Module_Destroy");
  GetErrorString* describe = library.Find<GetErrorString>("CuteDSLRT_GetErrorString");
};

#if defined(__x86_64__)
constexpr int kHostMachine = EM_X86_64;
#elif defined(__aarch64__)
constexpr int kHostMachine = EM_AARCH64;
#else
constexpr int kHostMachine = EM_NONE;  // The DSL has no other host.
#endif

std::string MachineName(int machine) {
  if (machine == EM_X86_64) return "x86-64";
  return machine == EM_AARCH64 ? "Arm (aarch64)" : "another processor";
}

// A launcher is host code, and one for another processor would end the process.
void CheckMachine(std::string_view object_code) {
  Elf64_Ehdr header;
  if (object_code.size() < sizeof header || object_code.substr(0, SELFMAG) != ELFMAG) {
    throw std::runtime_error("its object file is damaged: it is not ELF");
  }
  std::memcpy(&header, object_code.data(), sizeof header);
  if (header.e_machine == kHostMachine) return;
  throw std::runtime_error("its launcher was compiled for " + MachineName(header.e_machine) +
                           ", but this host is " + MachineName(kHostMachine) +
                           "; export or compile the function again on a host of this kind");
}

}  // namespace

bool HasCurrentDevice() {
  int device = 0;
  return Driver::Get().get_device(&device) == 0;
}

Device CurrentDevice() {
  const Driver& driver = Driver::Get();
  int device = 0;
  driver.Check(driver.get_device(&device), "finding the current GPU");
  const auto read = [&](Attribute attribute) {
    int value = 0;
    driver.Check(driver.get_attribute(&value, attribute, device), "querying the GPU");
    return value;
  };
  return {read(kSmCount), 10 * read(kCapabilityMajor) + read(kCapabilityMinor)};
}

void FillBytes(void* device_memory, std::uint8_t value, std::size_t size, Stream* stream) {
  if (size == 0) return;
  const Driver& driver = Driver::Get();
  driver.Check(driver.memset(device_memory, value, size, stream), "filling an output");
}

void Finish(Stream* stream) {
  const Driver& driver = Driver::Get();
  int capturing = 0;
  driver.Check(driver.is_capturing(stream, &capturing), "querying the stream");
  if (!capturing) driver.Check(driver.synchronize(stream), "running it");
}

void SetRuntimeLibrary(std::string path) {
  const std::lock_guard lock(runtime_path_mutex);
  runtime_path = std::move(path);
}

Launcher::Launcher(std::string_view symbol, std::string_view object_code) {
  CheckMachine(object_code);
  const Runtime& runtime = Runtime::Get();
  void* module = nullptr;
  runtime.Check(runtime.create(&module, object_code.data(), object_code.size(), nullptr, 0),
                "reading its object file");
  const int error = runtime.get_function(&function_, module, std::string(symbol).c_str());
  if (error != 0) runtime.destroy(module);
  runtime.Check(error, "loading it onto the GPUs");
}

void Launcher::Run(std::vector<void*> arguments) const {
  const Runtime& runtime = Runtime::Get();
  std::int32_t cuda_error = 0;
  arguments.push_back(&cuda_error);
  const int error = runtime.run(function_, arguments.data(), arguments.size());
  Driver::Get().Check(cuda_error, "launching it");
  runtime.Check(error, "launching it");
}

}  // namespace jax_fa4
