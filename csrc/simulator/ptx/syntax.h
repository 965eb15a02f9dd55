// PTX text as a tree. Nothing here knows what an instruction means.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace simulator::ptx {

struct Term {
  enum class Kind { kName, kInteger, kReal, kList, kAddress };
  Kind kind = Kind::kName;
  std::string name;
  int64_t integer = 0;  // A literal's bits, or the offset that follows a name.
  double real = 0;
  bool negated = false;
  std::vector<Term> items;  // Of {a, b}, (a, b), a|b and [a, {b, c}].
};

struct Statement {
  int line = 0;
  int scope = 0;
  std::string text;
  std::string origin;  // The source file and line, when the PTX has them.
  std::string opcode;
  Term guard;  // Nameless when there is none.
  std::vector<Term> operands;
};

struct Variable {
  std::string name;
  std::string space;
  size_t alignment = 1;
  size_t size = 0;  // Zero for the dynamic shared array.
  std::vector<uint8_t> contents;
};

// A pair of braces. Inline assembly reuses its names, so they are looked up from the inside out.
struct Scope {
  int parent = -1;
  std::map<std::string, int> register_bits;
  std::map<std::string, int> numbered_register_bits;  // Declared as name<count>.
  std::map<std::string, int> labels;
  std::map<std::string, std::vector<std::string>> branch_targets;
};

struct Entry {
  std::string name;
  std::vector<Variable> variables;  // Parameters in order, and all else that the kernel can name.
  std::map<std::string, std::vector<int>> directives;  // Such as reqntid.
  std::vector<Scope> scopes;
  std::vector<Statement> statements;
};

struct Module {
  std::string target;
  std::vector<Entry> entries;
};

Module parse(std::string_view source);

}  // namespace simulator::ptx
