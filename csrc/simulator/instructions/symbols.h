// Gives every name and literal of a kernel its row in the register file.
#pragma once

#include "machine/kernel.h"
#include "ptx/syntax.h"

namespace simulator {

class Symbols {
 public:
  struct Register {
    uint32_t row;
    int bits;
    bool writable;
  };

  // Lays out the entry's parameters and variables in `kernel`.
  Symbols(const ptx::Entry& entry, Kernel& kernel);

  // A register, a special register, the sink `_`, or the address of a variable.
  Register find(const std::string& name, int scope);
  uint32_t literal(uint64_t value);
  int label(const std::string& name, int scope) const;
  std::vector<int> label_table(const std::string& name, int scope) const;

 private:
  uint32_t allocate(int bits);
  void place(const ptx::Variable& variable);
  void place_shared(const std::string& name, size_t offset);
  std::optional<Register> declared(const std::string& name, int scope);

  const ptx::Entry& entry_;
  Kernel& kernel_;
  std::map<std::pair<int, std::string>, Register> registers_;
  std::map<std::string, Register> globals_;
  std::map<uint64_t, uint32_t> literals_;
};

}  // namespace simulator
