// The XLA FFI handler. It loads the kernel that a call carries, launches it and reports errors; it
// knows nothing of attention. jax_fa4/_runtime/handler.py emits the calls.
//
// A call's operands are the kernel's inputs and then its updated arrays; its results are the
// outputs and then the updated arrays again, in the same buffers.

#include <pybind11/pybind11.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "libraries.h"
#include "xla/ffi/api/ffi.h"

namespace jax_fa4 {

namespace ffi = xla::ffi;

// A call's attributes.
struct Call {
  std::string_view symbol;
  std::string_view object_code;
  std::string_view arch;
  std::string_view dsl_version;
  std::int32_t input_count;
  ffi::Span<const std::int32_t> words;
};

}  // namespace jax_fa4

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_fa4::Call, StructMember<std::string_view>("symbol"),
                                      StructMember<std::string_view>("object_code"),
                                      StructMember<std::string_view>("arch"),
                                      StructMember<std::string_view>("dsl_version"),
                                      StructMember<std::int32_t>("input_count"),
                                      StructMember<Span<const std::int32_t>>("words"));

namespace jax_fa4 {
namespace {

constexpr std::uint8_t kNanByte = 0xFF;  // in every floating-point format
constexpr std::uintptr_t kAlignment = 16;

std::string installed_dsl_version;  // set on import, before the handler is registered
std::atomic<bool> dirty_outputs = false;

void CheckArchitecture(const Call& call, const Device& device) {
  // A cubin with the "a" suffix runs on its own compute capability alone.
  const std::string gpu = "sm_" + std::to_string(device.capability);
  if (call.arch != gpu + "a") {
    throw std::runtime_error("it was compiled for " + std::string(call.arch) +
                             ", but this GPU is " + gpu +
                             "; check `backend` and JAX_FA4_ARCH, and export again if this is an "
                             "exported function");
  }
}

// Each symbol is loaded once, however many executables, threads and GPUs use it.
const Launcher& Load(const Call& call) {
  if (call.dsl_version != installed_dsl_version) {
    throw std::runtime_error("it was compiled with CuTe DSL " + std::string(call.dsl_version) +
                             ", but this jax_fa4 runs kernels of " + installed_dsl_version +
                             "; export the function again");
  }
  // Leaked, because XLA's threads may outlive static destructors.
  static auto& mutex = *new std::shared_mutex;
  static auto& launchers = *new std::map<std::string, Launcher, std::less<>>;
  {
    const std::shared_lock lock(mutex);
    if (const auto found = launchers.find(call.symbol); found != launchers.end()) {
      return found->second;
    }
  }
  const std::unique_lock lock(mutex);
  return launchers.try_emplace(std::string(call.symbol), call.symbol, call.object_code)
      .first->second;
}

template <typename Buffer>
Buffer Unwrap(ffi::ErrorOr<Buffer> buffer) {
  if (buffer.has_error()) throw std::runtime_error(buffer.error().message());
  return *buffer;
}

std::vector<void*> Pointers(ffi::RemainingArgs operands, ffi::RemainingRets results,
                            std::size_t input_count) {
  std::vector<void*> pointers;
  for (std::size_t i = 0; i < input_count; ++i) {
    pointers.push_back(Unwrap(operands.get<ffi::AnyBuffer>(i)).untyped_data());
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    pointers.push_back(Unwrap(results.get<ffi::AnyBuffer>(i))->untyped_data());
  }
  for (std::size_t i = 0; i < pointers.size(); ++i) {
    if (reinterpret_cast<std::uintptr_t>(pointers[i]) % kAlignment != 0) {
      throw std::runtime_error("its array " + std::to_string(i) + " is not aligned to 16 bytes");
    }
  }
  return pointers;
}

void DirtyOutputs(ffi::RemainingRets results, std::size_t updated_count, Stream* stream) {
  for (std::size_t i = 0; i + updated_count < results.size(); ++i) {
    auto output = Unwrap(results.get<ffi::AnyBuffer>(i));
    FillBytes(output->untyped_data(), kNanByte, output->size_bytes(), stream);
  }
}

// No exception may cross into XLA.
template <typename Action>
ffi::Error Reporting(const Call& call, Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("jax_fa4 cannot run the kernel " + std::string(call.symbol) + ": " +
                                error.what());
  }
}

// Runs before XLA starts to capture a command buffer, during which nothing may be loaded.
ffi::Error Prepare(Call call) {
  return Reporting(call, [&] {
    if (HasCurrentDevice()) CheckArchitecture(call, CurrentDevice());
    Load(call);
  });
}

ffi::Error Execute(Stream* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   Call call) {
  return Reporting(call, [&] {
    Device device = CurrentDevice();
    CheckArchitecture(call, device);
    const Launcher& launcher = Load(call);
    const auto input_count = static_cast<std::size_t>(call.input_count);
    std::vector<void*> pointers = Pointers(operands, results, input_count);
    if (dirty_outputs) DirtyOutputs(results, operands.size() - input_count, stream);

    std::vector<void*> arguments = {&stream, &device.sm_count};
    for (void*& pointer : pointers) arguments.push_back(&pointer);
    for (const std::int32_t& word : call.words) arguments.push_back(const_cast<int32_t*>(&word));
    launcher.Run(std::move(arguments));
  });
}

ffi::Error ExecuteWithoutStream(ffi::RemainingArgs operands, ffi::RemainingRets results,
                                Call call) {
  return Execute(nullptr, operands, results, call);
}

XLA_FFI_DEFINE_HANDLER(kPrepare, Prepare, ffi::Ffi::BindPrepare().Attrs<Call>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<Stream*>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs<Call>(),
                       {ffi::Traits::kCmdBufferCompatible});

// XLA's CPU runtime has no prepare stage and no streams. Tests run these against a mock driver.
XLA_FFI_DEFINE_HANDLER(kInstantiateOnCpu, Prepare, ffi::Ffi::BindInstantiate().Attrs<Call>());
XLA_FFI_DEFINE_HANDLER(kExecuteOnCpu, ExecuteWithoutStream,
                       ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs<Call>());

pybind11::capsule Capsule(XLA_FFI_Handler* handler) {
  return pybind11::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace
}  // namespace jax_fa4

PYBIND11_MODULE(_ffi, module) {
  using namespace jax_fa4;
  using namespace pybind11::literals;
  module.def("gpu_handlers", [] {
    return pybind11::dict("prepare"_a = Capsule(kPrepare), "execute"_a = Capsule(kExecute));
  });
  module.def("cpu_handlers", [] {
    return pybind11::dict("instantiate"_a = Capsule(kInstantiateOnCpu),
                          "execute"_a = Capsule(kExecuteOnCpu));
  });
  module.def("set_dsl_version", [](std::string version) { installed_dsl_version = version; });
  module.def("set_runtime_library", &SetRuntimeLibrary);
  module.def("swap_dirty_outputs", [](bool dirty) { return dirty_outputs.exchange(dirty); });
}
