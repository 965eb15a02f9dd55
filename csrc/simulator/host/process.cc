#include "host/process.h"

namespace simulator {
namespace {

// A decoded attention kernel takes a few megabytes.
constexpr size_t kMostPrograms = 64;

}  // namespace

// Never destroyed: XLA's threads may still be simulating while the interpreter exits.
Process& Process::instance() {
  static Process* process = new Process;
  return *process;
}

Settings Process::settings() {
  std::lock_guard lock(mutex_);
  return settings_;
}

void Process::configure(Settings settings) {
  std::lock_guard lock(mutex_);
  settings_ = std::move(settings);
}

void Process::add(Report report) {
  std::lock_guard lock(mutex_);
  if (!settings_.keeps_reports) return;
  for (Event& event : report.events) {
    event.launch += report_.launches.size();
    report_.events.push_back(std::move(event));
  }
  std::ranges::move(report.launches, std::back_inserter(report_.launches));
  report_.instructions += report.instructions;
  report_.work.tensor_flops += report.work.tensor_flops;
  report_.work.special_functions += report.work.special_functions;
  report_.work.shared_bytes += report.work.shared_bytes;
  report_.forms.merge(report.forms);
}

Report Process::take_report() {
  std::lock_guard lock(mutex_);
  return std::exchange(report_, {});
}

std::shared_ptr<const Program> Process::load(std::string_view object, std::string_view symbol,
                                             std::string_view ptx) {
  std::lock_guard lock(mutex_);
  std::tuple key{symbol, object, ptx};
  if (auto found = programs_.find(key); found != programs_.end()) return found->second;
  auto program = std::make_shared<const Program>(object, std::string(symbol), ptx);
  if (programs_.size() == kMostPrograms) programs_.clear();
  programs_.emplace(key, program);
  return program;
}

}  // namespace simulator
