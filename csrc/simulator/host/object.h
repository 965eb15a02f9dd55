// Loads a relocatable x86-64 ELF object into this process, with no linker and no file.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace simulator {

class HostObject {
 public:
  using Imports = std::map<std::string, void*, std::less<>>;

  // A symbol that `imports` lacks is sought in the C library.
  HostObject(std::string_view elf, const Imports& imports);

  void* symbol(const std::string& name) const;

 private:
  std::shared_ptr<std::byte> image_;
  std::map<std::string, void*> symbols_;
};

}  // namespace simulator
