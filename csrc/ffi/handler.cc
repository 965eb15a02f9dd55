// The XLA FFI handler. It loads the kernel that a call carries, launches it and reports errors; it
// knows nothing of attention. jax_fa4/_runtime/handler.py emits the calls.
//
// A call's operands are the kernel's inputs and then its updated arrays; its results are the
// outputs and then the updated arrays again, in the same buffers.
//
// A launch either carries the code itself (v1), or has one more operand at the end (v2): the
// result of a load call, which carries the code for all launches of that kernel.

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

#include "../launch_log.h"
#include "libraries.h"
#include "write_rows.h"
#include "xla/ffi/api/ffi.h"

namespace jax_fa4 {

namespace ffi = xla::ffi;

// The attributes of a load call.
struct Kernel {
  std::string_view symbol;
  std::string_view object_code;
  std::string_view arch;
  std::string_view dsl_version;
};

// The attributes of a launch that follows one.
struct Launch {
  std::string_view symbol;
  std::string_view arch;
  std::int32_t input_count;
  ffi::Span<const std::int32_t> words;
};

// The attributes of a launch that carries its code.
struct Call {
  std::string_view symbol;
  std::string_view object_code;
  std::string_view arch;
  std::string_view dsl_version;
  std::int32_t input_count;
  ffi::Span<const std::int32_t> words;

  Kernel kernel() const { return {symbol, object_code, arch, dsl_version}; }
  Launch launch() const { return {symbol, arch, input_count, words}; }
};

}  // namespace jax_fa4

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_fa4::Kernel, StructMember<std::string_view>("symbol"),
                                      StructMember<std::string_view>("object_code"),
                                      StructMember<std::string_view>("arch"),
                                      StructMember<std::string_view>("dsl_version"));
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_fa4::Launch, StructMember<std::string_view>("symbol"),
                                      StructMember<std::string_view>("arch"),
                                      StructMember<std::int32_t>("input_count"),
                                      StructMember<Span<const std::int32_t>>("words"));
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

void CheckArchitecture(std::string_view arch, const Device& device) {
  // Each kernel is compiled and tiled for one compute capability, with the "a" suffix or without.
  const std::string gpu = "sm_" + std::to_string(device.capability);
  if (arch != gpu && arch != gpu + "a") {
    throw std::runtime_error("it was compiled for " + std::string(arch) + ", but this GPU is " +
                             gpu +
                             "; check `backend` and JAX_FA4_ARCH, and export again if this is an "
                             "exported function");
  }
}

// Each symbol is loaded once, however many executables, threads and GPUs use it. These are leaked,
// because XLA's threads may outlive static destructors.
auto& launchers_mutex = *new std::shared_mutex;
auto& launchers = *new std::map<std::string, Launcher, std::less<>>;

const Launcher* Find(std::string_view symbol) {
  const std::shared_lock lock(launchers_mutex);
  const auto found = launchers.find(symbol);
  return found == launchers.end() ? nullptr : &found->second;
}

void Load(const Kernel& kernel) {
  if (HasCurrentDevice()) CheckArchitecture(kernel.arch, CurrentDevice());
  if (kernel.dsl_version != installed_dsl_version) {
    throw std::runtime_error("it was compiled with CuTe DSL " + std::string(kernel.dsl_version) +
                             ", but this jax_fa4 runs kernels of " + installed_dsl_version +
                             "; export the function again");
  }
  if (Find(kernel.symbol)) return;
  const std::unique_lock lock(launchers_mutex);
  launchers.try_emplace(std::string(kernel.symbol), kernel.symbol, kernel.object_code);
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

void Run(const Launch& launch, ffi::RemainingArgs operands, std::size_t array_count,
         ffi::RemainingRets results, Stream* stream) {
  Device device = CurrentDevice();
  CheckArchitecture(launch.arch, device);
  const Launcher* launcher = Find(launch.symbol);
  if (!launcher) throw std::runtime_error("no call has loaded its code");
  const auto input_count = static_cast<std::size_t>(launch.input_count);
  std::vector<void*> pointers = Pointers(operands, results, input_count);
  if (dirty_outputs) DirtyOutputs(results, array_count - input_count, stream);

  std::vector<void*> arguments = {&stream, &device.sm_count};
  for (void*& pointer : pointers) arguments.push_back(&pointer);
  for (const std::int32_t& word : launch.words) arguments.push_back(const_cast<int32_t*>(&word));
  const LoggedLaunch logged(launch.symbol);
  launcher->Run(std::move(arguments));
  if (logged.is_logged()) Finish(stream);
}

// No exception may cross into XLA.
template <typename Action>
ffi::Error Reporting(std::string_view symbol, Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("jax_fa4 cannot run the kernel " + std::string(symbol) + ": " +
                                error.what());
  }
}

// Runs before XLA starts to capture a command buffer, during which nothing may be loaded.
ffi::Error PrepareLoad(Kernel kernel) {
  return Reporting(kernel.symbol, [&] { Load(kernel); });
}

ffi::Error PrepareCall(Call call) { return PrepareLoad(call.kernel()); }

ffi::Error ExecuteLoad(Stream* stream, ffi::RemainingArgs, ffi::RemainingRets results,
                       Kernel kernel) {
  return Reporting(kernel.symbol, [&] {
    Load(kernel);
    // Some versions of XLA refuse a call that adds nothing to the command buffer that it is in.
    auto loaded = Unwrap(results.get<ffi::AnyBuffer>(0));
    FillBytes(loaded->untyped_data(), 0, loaded->size_bytes(), stream);
  });
}

ffi::Error ExecuteLaunch(Stream* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                         Launch launch) {
  return Reporting(launch.symbol,
                   [&] { Run(launch, operands, operands.size() - 1, results, stream); });
}

ffi::Error ExecuteCall(Stream* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       Call call) {
  return Reporting(call.symbol, [&] {
    Load(call.kernel());
    Run(call.launch(), operands, operands.size(), results, stream);
  });
}

template <typename Attributes, auto prepare>
XLA_FFI_Handler* PrepareOnGpu() {
  XLA_FFI_DEFINE_HANDLER(kHandler, prepare, ffi::Ffi::BindPrepare().Attrs<Attributes>(),
                         {ffi::Traits::kCmdBufferCompatible});
  return kHandler;
}

template <typename Attributes, auto execute>
XLA_FFI_Handler* ExecuteOnGpu() {
  XLA_FFI_DEFINE_HANDLER(kHandler, execute,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<Stream*>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs<Attributes>(),
                         {ffi::Traits::kCmdBufferCompatible});
  return kHandler;
}

// XLA's CPU runtime has no prepare stage and no streams. Tests run these against a mock driver.
template <typename Attributes, auto prepare>
XLA_FFI_Handler* InstantiateOnCpu() {
  XLA_FFI_DEFINE_HANDLER(kHandler, prepare, ffi::Ffi::BindInstantiate().Attrs<Attributes>());
  return kHandler;
}

template <typename Attributes, auto execute>
ffi::Error WithoutStream(ffi::RemainingArgs operands, ffi::RemainingRets results,
                         Attributes attributes) {
  return execute(nullptr, operands, results, attributes);
}

template <typename Attributes, auto execute>
XLA_FFI_Handler* ExecuteOnCpu() {
  XLA_FFI_DEFINE_HANDLER(kHandler, (WithoutStream<Attributes, execute>),
                         ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs<Attributes>());
  return kHandler;
}

pybind11::capsule Capsule(XLA_FFI_Handler* handler) {
  return pybind11::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace
}  // namespace jax_fa4

PYBIND11_MODULE(_ffi, module) {
  using namespace jax_fa4;
  using namespace pybind11::literals;
  using pybind11::dict;
  module.def("gpu_handlers", [] {
    return dict(
        "jax_fa4_load_v1"_a = dict("prepare"_a = Capsule(PrepareOnGpu<Kernel, PrepareLoad>()),
                                   "execute"_a = Capsule(ExecuteOnGpu<Kernel, ExecuteLoad>())),
        "jax_fa4_launch_v2"_a = dict("execute"_a = Capsule(ExecuteOnGpu<Launch, ExecuteLaunch>())),
        "jax_fa4_launch_v1"_a = dict("prepare"_a = Capsule(PrepareOnGpu<Call, PrepareCall>()),
                                     "execute"_a = Capsule(ExecuteOnGpu<Call, ExecuteCall>())));
  });
  module.def("cpu_handlers", [] {
    return dict(
        "jax_fa4_load_v1"_a =
            dict("instantiate"_a = Capsule(InstantiateOnCpu<Kernel, PrepareLoad>()),
                 "execute"_a = Capsule(ExecuteOnCpu<Kernel, ExecuteLoad>())),
        "jax_fa4_launch_v2"_a = dict("execute"_a = Capsule(ExecuteOnCpu<Launch, ExecuteLaunch>())),
        "jax_fa4_launch_v1"_a =
            dict("instantiate"_a = Capsule(InstantiateOnCpu<Call, PrepareCall>()),
                 "execute"_a = Capsule(ExecuteOnCpu<Call, ExecuteCall>())));
  });
  module.def("write_rows_handler", [] { return Capsule(WriteRowsHandler()); });
  module.def("set_dsl_version", [](std::string version) { installed_dsl_version = version; });
  module.def("set_runtime_library", &SetRuntimeLibrary);
  module.def("swap_dirty_outputs", [](bool dirty) { return dirty_outputs.exchange(dirty); });
}
