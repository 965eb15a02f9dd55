#include "host/program.h"

#include <cfenv>

#include "host/cuda.h"
#include "instructions/calibrated_forms.h"
#include "instructions/decoder.h"

namespace simulator {
namespace {

// XLA's threads flush subnormals to zero, and a GPU does not.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

void check_forms(const Report& report) {
  for (const std::string& form : report.forms) {
    if (kCalibratedForms.contains(form)) continue;
    fail("no kernel from real hardware has calibrated the form '", form, "'",
         cite(Rule::kCalibratedForms));
  }
}

LaunchRecord record_of(const Launch& launch) {
  std::vector<std::string> parameters;
  for (auto [offset, size] : launch.kernel->parameters) {
    parameters.emplace_back(launch.constants.begin() + offset,
                            launch.constants.begin() + offset + size);
  }
  return {launch.kernel->name,         launch.blocks, launch.threads, launch.cluster,
          launch.dynamic_shared_bytes, parameters};
}

// What a launch touched is in flight for the next, and so is all that it did not wait for.
void start_next_launch(std::span<Buffer> buffers, bool overlapped) {
  for (Buffer& buffer : buffers) {
    buffer.prior_grid_wrote =
        std::exchange(buffer.written, false) || (overlapped && buffer.prior_grid_wrote);
    buffer.prior_grid_read =
        std::exchange(buffer.read, false) || (overlapped && buffer.prior_grid_read);
  }
}

}  // namespace

Program::Program(std::string_view object, const std::string& symbol, std::string_view source)
    : object_(object, FakeCuda::functions()) {
  DefaultFloatEnvironment environment;
  ptx::Module module = ptx::parse(source);
  if (!module.target.starts_with("sm_")) fail("the PTX names no target");
  compute_capability_ = std::atoi(module.target.c_str() + 3);
  for (const ptx::Entry& entry : module.entries) kernels_.emplace(entry.name, decode(entry));

  entry_ = object_.symbol(static_cast<const char*>(object_.symbol(symbol + "_function_name")));
  FakeCuda cuda(kernels_, compute_capability_, 1);
  void* library = nullptr;
  void* handle = &library;
  cuda.call(object_.symbol(text("_mlir_", symbol, "_cuda_init")), {&handle});
  cuda.call(object_.symbol(text("_mlir_", symbol, "_cuda_load")), {&handle});
}

void Program::run(std::span<Buffer> buffers, std::span<const int32_t> words,
                  const Settings& settings, Report& report) const {
  DefaultFloatEnvironment environment;
  std::vector<uint64_t> values = {0, static_cast<uint64_t>(settings.sm_count)};
  for (size_t index = 0; index < buffers.size(); ++index) values.push_back(buffer_address(index));
  values.insert(values.end(), words.begin(), words.end());
  std::vector<void*> arguments;
  for (uint64_t& value : values) arguments.push_back(&value);
  FakeCuda cuda(kernels_, compute_capability_, settings.sm_count);
  cuda.call(entry_, arguments);

  for (size_t number = 0; number < cuda.launches.size(); ++number) {
    try {
      Grid grid(std::move(cuda.launches[number]), buffers, settings, report);
      grid.run();
      if (settings.enforces(Rule::kCalibratedForms)) check_forms(report);
      report.launches.push_back(record_of(grid.launch));
      start_next_launch(buffers, grid.launch.overlaps_prior_grid && !grid.awaited_prior_grid);
    } catch (const Finding& finding) {
      if (cuda.launches.size() == 1) throw;
      fail(finding.what(), "\n  in launch ", number + 1, " of ", cuda.launches.size());
    }
  }
}

}  // namespace simulator
