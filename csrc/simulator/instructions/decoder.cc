#include "instructions/decoder.h"

#include <cfenv>

#include "instructions/symbols.h"

namespace simulator {
namespace {

using Kind = ptx::Term::Kind;

constexpr int kMostRefusalsListed = 12;

InstructionTable all_but_float_instructions() {
  InstructionTable table;
  for (auto part :
       {async_copy_instructions, atomic_instructions, barrier_instructions, control_instructions,
        convert_instructions, integer_instructions, load_store_instructions, mbarrier_instructions,
        tcgen05_memory_instructions, tcgen05_mma_instructions, warp_instructions,
        warp_matrix_instructions, wgmma_instructions}) {
    table.merge(part());
  }
  return table;
}

const InstructionTable::value_type* longest_match(const InstructionTable& table,
                                                  std::string_view opcode) {
  for (size_t end = opcode.size(); end && end != opcode.npos; end = opcode.rfind('.', end - 1)) {
    if (auto found = table.find(opcode.substr(0, end)); found != table.end()) return &*found;
  }
  return nullptr;
}

const InstructionTable::value_type& look_up(std::string_view opcode) {
  static const InstructionTable floats = float_instructions();
  static const InstructionTable others = all_but_float_instructions();
  std::optional<Type> last = parse_type(opcode.substr(opcode.rfind('.') + 1));
  const auto* found = last && last->is_float() ? longest_match(floats, opcode) : nullptr;
  if (!found) found = longest_match(others, opcode);
  if (!found) fail("this instruction is not modelled");
  return *found;
}

std::string location(const ptx::Statement& statement) {
  std::string origin = statement.origin.empty() ? "" : text(" (", statement.origin, ")");
  return text("PTX line ", statement.line, origin, ": ", statement.text);
}

// Hardware has confirmed no tcgen05 instruction here. A repeat count makes no new form.
std::string calibrated_form(const std::string& opcode) {
  if (!opcode.starts_with("tcgen05")) return {};
  size_t count = std::min(opcode.find(".x"), opcode.size());
  return opcode.substr(0, count) +
         opcode.substr(std::min(opcode.find('.', count + 1), opcode.size()));
}

Instruction decode(const ptx::Statement& statement, Symbols& symbols) {
  Instruction result;
  result.line = statement.line;
  result.opcode = statement.opcode;
  result.form = calibrated_form(statement.opcode);
  for (std::string_view name :
       {"ex2.", "lg2.", "rcp.", "rsqrt.", "sqrt.", "tanh.", "sin.", "cos."}) {
    result.is_special_function |= statement.opcode.starts_with(name);
  }
  result.location = location(statement);
  if (!statement.guard.name.empty()) {
    uint32_t row = symbols.find(statement.guard.name, statement.scope).row;
    result.guard = Operand{.row = row, .bits = 1, .negated = statement.guard.negated};
  }
  const auto& [name, decode_operands] = look_up(statement.opcode);
  Decoder decoder(statement, name.size(), symbols, result);
  result.action = decode_operands(decoder);
  decoder.finish();
  return result;
}

}  // namespace

Kernel decode(const ptx::Entry& entry) {
  Kernel kernel;
  kernel.name = entry.name;
  kernel.directives = entry.directives;
  for (const auto& [name, values] : entry.directives) {
    static const std::set<std::string> known = {"reqntid", "maxntid",           "minnctapersm",
                                                "maxnreg", "reqnctapercluster", "explicitcluster"};
    if (!known.contains(name) || values.size() > 3) fail("directive .", name, " is not modelled");
  }
  Symbols symbols(entry, kernel);
  std::map<std::string, std::string> refusals;  // The first for each opcode.
  for (const ptx::Statement& statement : entry.statements) {
    try {
      kernel.instructions.push_back(decode(statement, symbols));
    } catch (const Finding& finding) {
      if (refusals.size() == kMostRefusalsListed) break;
      refusals.try_emplace(statement.opcode,
                           text("\n  ", location(statement), "\n    ", finding.what()));
    }
  }
  std::string message;
  for (const auto& [opcode, refusal] : refusals) message += refusal;
  if (!message.empty()) fail("the simulator refuses this kernel:", message);
  ptx::Statement end;
  end.opcode = "exit";
  end.text = "the end of the kernel";
  kernel.instructions.push_back(decode(end, symbols));
  return kernel;
}

std::optional<Type> parse_type(std::string_view name) {
  static const std::map<std::string, Type, std::less<>> types = [] {
    std::map<std::string, Type, std::less<>> all = {{"pred", kPredicate}};
    for (int bits : {8, 16, 32, 64}) {
      for (char kind : {'b', 'u', 's'}) all[text(kind, bits)] = {kind, bits};
    }
    all["f64"] = {'f', 64, Format{64, 52, 0, true}};
    for (auto [stem, format] : {std::pair{"f32", kF32},
                                {"f16", kF16},
                                {"bf16", kBf16},
                                {"e4m3", kE4M3},
                                {"e5m2", kE5M2}}) {
      if (format.bits > 8) all[stem] = {'f', format.bits, format};
      all[text(stem, "x2")] = {'f', 2 * format.bits, format, 2};
    }
    return all;
  }();
  auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

Action with_rounding(Rounding rounding, Action action) {
  if (rounding == Rounding::kNearest) return action;
  int mode = rounding == Rounding::kZero   ? FE_TOWARDZERO
             : rounding == Rounding::kDown ? FE_DOWNWARD
                                           : FE_UPWARD;
  return [mode, action](Warp& warp) {
    std::fesetround(mode);
    action(warp);
    std::fesetround(FE_TONEAREST);
  };
}

Values Address::read(const Warp& warp) const {
  Values values = warp.read(base);
  uint64_t mask = ~uint64_t{0} >> (64 - base.bits);
  for (uint64_t& value : values) value = (value + offset) & mask;
  return values;
}

uint64_t Address::read_uniform(const Warp& warp) const {
  return (warp.read_uniform(base) + offset) & ~uint64_t{0} >> (64 - base.bits);
}

Decoder::Decoder(const ptx::Statement& statement, size_t name_length, Symbols& symbols,
                 Instruction& result)
    : statement_(statement), symbols_(symbols), result_(result) {
  std::string_view rest = std::string_view(statement.opcode).substr(name_length);
  while (!rest.empty()) {
    size_t end = std::min(rest.find('.', 1), rest.size());
    modifiers_.push_back(rest.substr(1, end - 1));
    rest.remove_prefix(end);
  }
}

void Decoder::refuse(std::string_view what) const { fail(what, " is not modelled"); }

void Decoder::finish() const {
  if (!modifiers_.empty()) refuse(text("modifier .", modifiers_[0]));
  if (more()) refuse(text("operand ", next_ + 1));
}

bool Decoder::has(std::string_view modifier) {
  auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

void Decoder::require(std::initializer_list<std::string_view> modifiers) {
  for (std::string_view modifier : modifiers) one_of({modifier});
}

std::string_view Decoder::option(std::initializer_list<std::string_view> choices) {
  auto found = std::ranges::find_first_of(modifiers_, choices);
  if (found == modifiers_.end()) return {};
  std::string_view choice = *std::ranges::find(choices, *found);
  modifiers_.erase(found);
  return choice;
}

std::string_view Decoder::one_of(std::initializer_list<std::string_view> choices) {
  std::string_view choice = option(choices);
  if (!choice.empty()) return choice;
  std::string list;
  for (std::string_view other : choices) list += text(list.empty() ? "." : " or .", other);
  refuse("a form without " + list);
}

std::string Decoder::prefixed(std::string_view prefix) {
  for (std::string_view modifier : modifiers_) {
    if (modifier.starts_with(prefix) && has(modifier)) {
      return std::string(modifier.substr(prefix.size()));
    }
  }
  return {};
}

std::optional<Type> Decoder::optional_type() {
  for (std::string_view modifier : modifiers_) {
    if (std::optional<Type> type = parse_type(modifier); type && has(modifier)) return type;
  }
  return std::nullopt;
}

Type Decoder::type() {
  if (std::optional<Type> type = optional_type()) return *type;
  refuse("this type");
}

Space Decoder::space() {
  std::string_view name = option({"global", "shared", "shared::cta", "shared::cluster", "local",
                                  "const", "param", "param::entry"});
  if (name.empty()) return Space::kGeneric;
  if (name == "global") return Space::kGlobal;
  if (name == "local") return Space::kLocal;
  if (name == "shared::cluster") return Space::kCluster;
  return name.starts_with("shared") ? Space::kShared : Space::kConstant;
}

Rounding Decoder::rounding() {
  std::string_view name = option({"rn", "rz", "rm", "rp"});
  return name == "rz"   ? Rounding::kZero
         : name == "rm" ? Rounding::kDown
         : name == "rp" ? Rounding::kUp
                        : Rounding::kNearest;
}

bool Decoder::next_is(Kind kind) const { return more() && statement_.operands[next_].kind == kind; }

bool Decoder::next_is_predicate() const {
  return next_is(Kind::kName) &&
         symbols_.find(statement_.operands[next_].name, statement_.scope).bits == 1;
}

size_t Decoder::next_length() const {
  return next_is(Kind::kList) ? statement_.operands[next_].items.size() : 1;
}

const ptx::Term& Decoder::take() {
  if (!more()) fail("an operand is missing");
  return statement_.operands[next_++];
}

Operand Decoder::operand(const ptx::Term& term, Type type, bool written) {
  Operand result{.bits = static_cast<uint8_t>(type.bits), .is_signed = type.is_signed()};
  if (term.kind == Kind::kList && term.items.size() == 1) {
    return operand(term.items[0], type, written);
  }
  if (!written && term.kind == Kind::kInteger) {
    result.row = symbols_.literal(term.integer);
  } else if (!written && term.kind == Kind::kReal && type.bits == 32) {
    result.row = symbols_.literal(as_bits(term.real));
  } else if (term.kind == Kind::kName && !term.integer) {
    Symbols::Register found = symbols_.find(term.name, statement_.scope);
    if (found.bits < type.bits) fail("'", term.name, "' has fewer than ", type.bits, " bits");
    if (written && !found.writable) fail("'", term.name, "' cannot be written");
    result.row = found.row;
    result.negated = term.negated;
    result.two_rows = found.bits == 64;
    std::vector<uint32_t>& rows = written ? result_.destinations : result_.sources;
    for (uint32_t half = 0; half <= result.two_rows; ++half) rows.push_back(found.row + half);
  } else {
    refuse(text("the form of operand ", next_));
  }
  return result;
}

std::vector<Operand> Decoder::operands(Type type, bool written) {
  const ptx::Term& term = take();
  if (term.kind != Kind::kList) return {operand(term, type, written)};
  std::vector<Operand> list;
  for (const ptx::Term& item : term.items) list.push_back(operand(item, type, written));
  return list;
}

Operand Decoder::source(Type type) { return operand(take(), type, false); }
Operand Decoder::destination(Type type) { return operand(take(), type, true); }
std::vector<Operand> Decoder::sources(Type type) { return operands(type, false); }
std::vector<Operand> Decoder::destinations(Type type) { return operands(type, true); }

std::pair<Operand, Operand> Decoder::destination_and_predicate(Type type) {
  const ptx::Term& term = take();
  if (term.kind == Kind::kList && term.items.size() == 2) {
    return {operand(term.items[0], type, true), operand(term.items[1], kPredicate, true)};
  }
  ptx::Term sink;
  sink.name = "_";
  return {operand(term, type, true), operand(sink, kPredicate, true)};
}

Address Decoder::address_in(const ptx::Term& term) {
  if (term.kind != Kind::kName) return {operand(term, kU64, false), 0};
  ptx::Term base = term;
  base.integer = 0;
  int bits = symbols_.find(term.name, statement_.scope).bits;
  return {operand(base, Type{'u', bits}, false), term.integer};
}

Address Decoder::address() {
  const ptx::Term& term = take();
  if (term.kind != Kind::kAddress) return address_in(term);
  if (term.items.size() != 1) refuse("this address");
  return address_in(term.items[0]);
}

std::pair<Address, std::vector<Operand>> Decoder::tensor_address() {
  const ptx::Term& term = take();
  if (term.kind != Kind::kAddress || term.items.size() != 2) refuse("this tensor address");
  std::vector<Operand> coordinates;
  for (const ptx::Term& item : term.items[1].items) {
    coordinates.push_back(operand(item, kS32, false));
  }
  return {address_in(term.items[0]), coordinates};
}

int64_t Decoder::constant() {
  if (!next_is(Kind::kInteger)) refuse("a variable in place of a constant");
  return take().integer;
}

std::string Decoder::name() { return take().name; }
int Decoder::label() { return symbols_.label(name(), statement_.scope); }
std::vector<int> Decoder::label_table() { return symbols_.label_table(name(), statement_.scope); }

Operand Decoder::member_mask() {
  result_.members = source(kU32);
  return *result_.members;
}

}  // namespace simulator
