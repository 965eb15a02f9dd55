// The one way in which a simulation fails.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace simulator {

// A fault of the kernel, or something that the simulator does not model.
struct Finding : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Hex {
  uint64_t value;
};

inline std::ostream& operator<<(std::ostream& out, Hex hex) {
  return out << "0x" << std::hex << hex.value << std::dec;
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Finding(text(parts...));
}

}  // namespace simulator
