// JAX_FA4_LAUNCH_LOG: a file that gets a line as each kernel starts and as it ends, so that another
// process can tell which one hangs. The GPU's handler and the simulator's both write it.
#pragma once

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

namespace jax_fa4 {

// A launch, from its start to its end. One that fails has ended too.
class LoggedLaunch {
 public:
  explicit LoggedLaunch(std::string_view symbol) : symbol_(symbol) {
    if (Path().empty()) return;
    file_ = std::fopen(Path().c_str(), "ae");
    if (file_ == nullptr) {
      throw std::runtime_error("cannot write JAX_FA4_LAUNCH_LOG=" + Path() + ": " +
                               std::strerror(errno));
    }
    Write("start");
  }

  LoggedLaunch(const LoggedLaunch&) = delete;
  LoggedLaunch& operator=(const LoggedLaunch&) = delete;

  ~LoggedLaunch() {
    if (file_ == nullptr) return;
    Write("end");
    std::fclose(file_);
  }

  bool is_logged() const { return file_ != nullptr; }

 private:
  // Read once, so that a launch pays nothing for it. Leaked, as XLA's threads outlive statics.
  static const std::string& Path() {
    static const std::string& path = *[] {
      const char* named = std::getenv("JAX_FA4_LAUNCH_LOG");
      return new std::string(named == nullptr ? "" : named);
    }();
    return path;
  }

  void Write(const char* event) {
    std::fprintf(file_, "%s %.*s\n", event, static_cast<int>(symbol_.size()), symbol_.data());
    std::fflush(file_);
  }

  std::string_view symbol_;
  std::FILE* file_ = nullptr;
};

}  // namespace jax_fa4
