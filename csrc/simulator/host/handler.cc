// A call's operands are the kernel's inputs and then its updated arrays; its results are the
// outputs and then the updated arrays again, in the same buffers.
#include "host/handler.h"

#include "../launch_log.h"
#include "host/process.h"
#include "xla/ffi/api/ffi.h"

namespace simulator {
namespace {

namespace ffi = xla::ffi;

std::span<uint8_t> bytes_of(const ffi::AnyBuffer& buffer) {
  return {static_cast<uint8_t*>(buffer.untyped_data()), buffer.size_bytes()};
}

std::vector<Buffer> buffers_of(ffi::RemainingArgs operands, ffi::RemainingRets results,
                               size_t inputs) {
  if (inputs > operands.size() || operands.size() - inputs > results.size()) {
    fail("the call has too few operands or results");
  }
  std::vector<Buffer> buffers;
  for (size_t index = 0; index < inputs; ++index) {
    buffers.push_back({bytes_of(operands.get<ffi::AnyBuffer>(index).value()), false});
  }
  size_t outputs = results.size() - (operands.size() - inputs);
  for (size_t index = 0; index < results.size(); ++index) {
    buffers.push_back({bytes_of(*results.get<ffi::AnyBuffer>(index).value()), true});
    if (index < outputs) std::ranges::fill(buffers.back().bytes, kPoison);
  }
  return buffers;
}

ffi::Error execute(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view name,
                   std::string_view object, std::string_view symbol, std::string_view ptx,
                   int32_t input_count, ffi::Span<const int32_t> words) {
  try {
    Process& process = Process::instance();
    std::vector<Buffer> buffers = buffers_of(operands, results, input_count);
    Report report;
    auto program = process.load(object, symbol, ptx);
    jax_fa4::LoggedLaunch logged(symbol);
    program->run(buffers, {words.begin(), words.size()}, process.settings(), report);
    process.add(std::move(report));
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return {ffi::ErrorCode::kFailedPrecondition, text("simulating ", name, ": ", error.what())};
  }
}

XLA_FFI_DEFINE_HANDLER(kExecute, execute,
                       ffi::Ffi::Bind()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("name")
                           .Attr<std::string_view>("object_code")
                           .Attr<std::string_view>("symbol")
                           .Attr<std::string_view>("ptx")
                           .Attr<int32_t>("input_count")
                           .Attr<ffi::Span<const int32_t>>("words"));

ffi::Error refuse_gpu(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return {ffi::ErrorCode::kFailedPrecondition,
          "interpret=True runs on a CPU, and these arrays are on a GPU: move them with "
          "jax.device_put(x, jax.devices('cpu')[0]), or set JAX_PLATFORMS=cpu"};
}

XLA_FFI_DEFINE_HANDLER(kRefuseGpu, refuse_gpu,
                       ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace

void* cpu_handler() { return reinterpret_cast<void*>(kExecute); }
void* gpu_handler() { return reinterpret_cast<void*>(kRefuseGpu); }

}  // namespace simulator
