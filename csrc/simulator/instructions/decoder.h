// Turns a PTX statement into an action.
//
// To add an instruction, write a function that takes what it understands from the Decoder and
// returns the action, and list it at the end of its file. A modifier or operand that the function
// leaves untaken is refused.
#pragma once

#include <initializer_list>

#include "instructions/numerics.h"
#include "machine/grid.h"
#include "ptx/syntax.h"

namespace simulator {

struct Type {
  char kind;  // b, u, s or f, and p for a predicate.
  int bits;   // Of the whole operand.
  Format format = kF32;
  int count = 1;  // Floats packed in the operand.

  bool is_float() const { return kind == 'f'; }
  bool is_signed() const { return kind == 's'; }
};

inline constexpr Type kPredicate{'p', 1};
inline constexpr Type kU16{'u', 16};
inline constexpr Type kU32{'u', 32};
inline constexpr Type kS32{'s', 32};
inline constexpr Type kU64{'u', 64};
inline constexpr Type kFloat{'f', 32};

struct Address {
  Operand base;
  int64_t offset;

  Values read(const Warp& warp) const;
  uint64_t read_uniform(const Warp& warp) const;
};

class Symbols;

class Decoder {
 public:
  Decoder(const ptx::Statement& statement, size_t name_length, Symbols& symbols,
          Instruction& result);

  // Modifiers. Each call takes the first that matches.
  bool has(std::string_view modifier);
  void require(std::initializer_list<std::string_view> modifiers);
  std::string_view option(std::initializer_list<std::string_view> choices);  // Empty if none.
  std::string_view one_of(std::initializer_list<std::string_view> choices);
  std::string prefixed(std::string_view prefix);  // What follows the prefix; empty if none.
  Type type();
  std::optional<Type> optional_type();
  Space space();
  Rounding rounding();

  // Operands, in order. Each call takes the next.
  bool more() const { return next_ < statement_.operands.size(); }
  size_t remaining() const { return statement_.operands.size() - next_; }
  bool next_is(ptx::Term::Kind kind) const;
  bool next_is_predicate() const;
  size_t next_length() const;  // Of a list; one for anything else.
  Operand source(Type type);
  Operand destination(Type type);
  std::vector<Operand> sources(Type type);  // A list, or a single operand.
  std::vector<Operand> destinations(Type type);
  std::pair<Operand, Operand> destination_and_predicate(Type type);
  Address address();
  std::pair<Address, std::vector<Operand>> tensor_address();
  int64_t constant();
  std::string name();
  int label();
  std::vector<int> label_table();

  void aligned() { result_.aligned = true; }  // The whole warp meets here.
  void require_sync_aligned() { require({"sync", "aligned"}), aligned(); }
  Operand member_mask();  // The lanes that the next operand names meet here.

  void finish() const;
  [[noreturn]] void refuse(std::string_view what) const;

 private:
  const ptx::Term& take();
  Operand operand(const ptx::Term& term, Type type, bool written);
  std::vector<Operand> operands(Type type, bool written);
  Address address_in(const ptx::Term& term);

  const ptx::Statement& statement_;
  Symbols& symbols_;
  Instruction& result_;
  std::vector<std::string_view> modifiers_;
  size_t next_ = 0;
};

using Decode = Action (*)(Decoder&);

// Keyed by the opcode's name, of which the longest match wins.
using InstructionTable = std::map<std::string, Decode, std::less<>>;

InstructionTable async_copy_instructions();
InstructionTable atomic_instructions();
InstructionTable barrier_instructions();
InstructionTable control_instructions();
InstructionTable convert_instructions();
InstructionTable float_instructions();  // Preferred when the opcode ends in a float type.
InstructionTable integer_instructions();
InstructionTable load_store_instructions();
InstructionTable mbarrier_instructions();
InstructionTable tcgen05_memory_instructions();
InstructionTable tcgen05_mma_instructions();
InstructionTable warp_instructions();
InstructionTable warp_matrix_instructions();
InstructionTable wgmma_instructions();

std::optional<Type> parse_type(std::string_view name);

// Runs `action` with the host's floating-point unit in this rounding mode.
Action with_rounding(Rounding rounding, Action action);

// Fails with a list of the statements that are not modelled.
Kernel decode(const ptx::Entry& entry);

}  // namespace simulator
