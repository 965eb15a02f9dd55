#include <charconv>

#include "ptx/syntax.h"
#include "ptx/tokens.h"

namespace simulator::ptx {
namespace {

constexpr size_t kLongestQuote = 160;
constexpr int64_t kLargestVariable = 1 << 24;
constexpr int kDeepestNesting = 64;

// One line of at most kLongestQuote characters: long register lists lose their middle.
std::string quote(std::string_view source) {
  std::string line;
  for (char c : source) {
    if (!std::isspace(static_cast<uint8_t>(c))) {
      line += c;
    } else if (!line.ends_with(' ')) {
      line += ' ';
    }
  }
  if (line.size() <= kLongestQuote) return line;
  return line.substr(0, kLongestQuote - 45) + " ... " + line.substr(line.size() - 40);
}

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(source) {}

  Module module() {
    while (!tokens_.done()) top_level_directive();
    for (Entry& entry : module_.entries) {
      entry.variables.insert(entry.variables.end(), globals_.begin(), globals_.end());
      for (Statement& statement : entry.statements) name_source_file(statement.origin);
    }
    return std::move(module_);
  }

 private:
  void top_level_directive() {
    int line = tokens_.line();
    std::string_view word = tokens_.next();
    if (word == ".visible" || word == ".extern" || word == ".weak") return;
    if (word == ".version" || word == ".address_size" || word == ".pragma") {
      tokens_.skip_rest_of(line);
    } else if (word == ".target") {
      module_.target = tokens_.next();
      tokens_.skip_rest_of(line);
    } else if (word == ".file") {
      std::string number(tokens_.next());
      std::string_view path = tokens_.next();
      files_[number] = path.substr(1, path.size() - 2);
      tokens_.skip_rest_of(line);
    } else if (word == ".section") {
      while (tokens_.next() != "}") continue;
    } else if (word == ".func") {
      function_declaration();
    } else if (word == ".entry") {
      entry();
    } else if (word == ".shared" || word == ".global" || word == ".const") {
      globals_.push_back(variable(word));
      tokens_.expect(";");
    } else {
      tokens_.refuse(text("'", word, "' is not modelled"));
    }
  }

  void name_source_file(std::string& origin) {
    size_t colon = origin.find(':');
    if (colon != std::string::npos) origin.replace(0, colon, files_[origin.substr(0, colon)]);
  }

  void function_declaration() {
    while (!tokens_.accept(";")) {
      if (tokens_.next() == "{") tokens_.refuse("functions other than kernels are not modelled");
    }
  }

  int type_bits(std::string_view type) {
    if (type == ".pred") return 1;
    if (type.ends_with("x2")) return 2 * type_bits(type.substr(0, type.size() - 2));
    for (int bits : {8, 16, 32, 64}) {
      std::string_view kinds = "bsuf";
      bool known = type.size() > 2 && kinds.find(type[1]) != kinds.npos;
      if (known && type.substr(2) == std::to_string(bits)) return bits;
    }
    tokens_.refuse(text("type '", type, "' is not modelled"));
  }

  size_t size() {
    Term term = number();
    if (term.integer < 0 || term.integer > kLargestVariable) tokens_.refuse("a size is too large");
    return term.integer;
  }

  Variable variable(std::string_view space) {
    Variable result;
    result.space = space.substr(1);
    size_t alignment = tokens_.accept(".align") ? size() : 1;
    size_t element = (type_bits(tokens_.next()) + 7) / 8;
    result.alignment = std::max(alignment, element);
    result.size = element;
    while (tokens_.at_directive()) {  // What a pointer parameter promises about its target.
      if (tokens_.next() == ".align") size();
    }
    result.name = tokens_.next();
    if (tokens_.accept("[")) {
      result.size = tokens_.peek() == "]" ? 0 : element * size();
      tokens_.expect("]");
    }
    if (tokens_.accept("=")) result.contents = initialiser(element);
    return result;
  }

  std::vector<uint8_t> initialiser(size_t element) {
    Term value = term(0);
    std::vector<uint8_t> bytes;
    for (const Term& item : value.kind == Term::Kind::kList ? value.items : std::vector{value}) {
      if (item.kind != Term::Kind::kInteger) tokens_.refuse("this initialiser is not modelled");
      for (size_t byte = 0; byte < element; ++byte) bytes.push_back(item.integer >> (8 * byte));
    }
    return bytes;
  }

  void entry() {
    Entry& entry = module_.entries.emplace_back();
    entry.name = tokens_.next();
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      tokens_.expect(".param");
      entry.variables.push_back(variable(".param"));
      tokens_.accept(",");
    }
    while (tokens_.at_directive()) {
      std::vector<int>& values = entry.directives[std::string(tokens_.next().substr(1))];
      while (tokens_.at_number()) {
        values.push_back(size());
        tokens_.accept(",");
      }
    }
    tokens_.expect("{");
    entry.scopes.emplace_back();
    for (int scope = 0; scope >= 0;) scope = body_item(entry, scope);
  }

  // Returns the scope that is open afterwards.
  int body_item(Entry& entry, int scope) {
    if (tokens_.accept("}")) return entry.scopes[scope].parent;
    if (tokens_.accept("{")) {
      entry.scopes.emplace_back().parent = scope;
      return entry.scopes.size() - 1;
    }
    if (tokens_.at_directive()) {
      body_directive(entry, entry.scopes[scope]);
    } else if (!tokens_.accept(";")) {
      statement_or_label(entry, scope);
    }
    return scope;
  }

  void body_directive(Entry& entry, Scope& scope) {
    int line = tokens_.line();
    std::string_view word = tokens_.next();
    if (word.starts_with(".reg.")) {
      registers(scope, word.substr(4));
    } else if (word == ".reg" || word == ".param") {  // A call's parameters act as registers.
      registers(scope, tokens_.next());
    } else if (word == ".local" || word == ".shared") {
      entry.variables.push_back(variable(word));
    } else if (word == ".loc") {
      std::string_view file = tokens_.next();
      origin_ = text(file, ":", tokens_.next());
      tokens_.skip_rest_of(line);
    } else if (word == ".pragma") {
      while (!tokens_.accept(";")) tokens_.next();
    } else {
      tokens_.refuse(text("'", word, "' is not modelled"));
    }
  }

  void registers(Scope& scope, std::string_view type) {
    int bits = type_bits(type);
    do {
      std::string name(tokens_.next());
      if (tokens_.accept("<")) {
        size();
        tokens_.expect(">");
        scope.numbered_register_bits[name] = bits;
      } else {
        scope.register_bits[name] = bits;
      }
    } while (tokens_.accept(","));
    tokens_.expect(";");
  }

  void label(const std::string& name, Scope& scope, int position) {
    if (!tokens_.accept(".branchtargets")) {
      scope.labels[name] = position;
      return;
    }
    do {
      scope.branch_targets[name].emplace_back(tokens_.next());
    } while (tokens_.accept(","));
  }

  void statement_or_label(Entry& entry, int scope) {
    Statement statement;
    statement.line = tokens_.line();
    statement.scope = scope;
    statement.origin = origin_;
    const char* start = tokens_.peek().data();
    if (tokens_.accept("@")) statement.guard = term(0);
    statement.opcode = tokens_.next();
    if (tokens_.accept(":")) {
      return label(statement.opcode, entry.scopes[scope], entry.statements.size());
    }
    while (tokens_.at_directive()) statement.opcode += tokens_.next();
    if (tokens_.peek() != ";") statement.operands = terms(0);
    const char* end = tokens_.peek().data();
    tokens_.expect(";");
    statement.text = quote({start, end});
    entry.statements.push_back(std::move(statement));
  }

  std::vector<Term> terms(int depth) {
    std::vector<Term> items;
    do {
      items.push_back(term(depth));
    } while (tokens_.accept(","));
    return items;
  }

  Term group(Term::Kind kind, std::string_view closer, int depth) {
    Term result;
    result.kind = kind;
    result.items = terms(depth + 1);
    tokens_.expect(closer);
    return result;
  }

  Term term(int depth) {
    if (depth > kDeepestNesting) tokens_.refuse("operands nest too deeply");
    if (tokens_.accept("{")) return group(Term::Kind::kList, "}", depth);
    if (tokens_.accept("(")) return group(Term::Kind::kList, ")", depth);
    if (tokens_.accept("[")) return group(Term::Kind::kAddress, "]", depth);
    if (tokens_.at_number() || tokens_.peek() == "-") return number();
    Term result;
    result.negated = tokens_.accept("!");
    result.name = tokens_.next();
    while (tokens_.accept("+") || tokens_.peek() == "-") {
      result.integer += static_cast<uint64_t>(number().integer);
    }
    if (!tokens_.accept("|")) return result;
    Term pair;
    pair.kind = Term::Kind::kList;
    pair.items = {result, term(depth + 1)};
    return pair;
  }

  template <class Number, class... Base>
  Number digits(std::string_view word, Base... base) {
    Number value{};
    auto [end, error] = std::from_chars(word.begin(), word.end(), value, base...);
    if (error != std::errc() || end != word.end()) tokens_.refuse(text("bad number '", word, "'"));
    return value;
  }

  Term number() {
    bool negative = tokens_.accept("-");
    std::string_view word = tokens_.next();
    Term result;
    if (word.find('.') != word.npos) {
      result.kind = Term::Kind::kReal;
      result.real = (negative ? -1 : 1) * digits<double>(word);
      return result;
    }
    if (word.ends_with('U')) word.remove_suffix(1);
    char prefix = word.size() > 1 && word[0] == '0' ? std::tolower(word[1]) : '\0';
    bool is_float = prefix == 'f' || prefix == 'd';
    if (is_float && negative) tokens_.refuse("a negated hexadecimal float is not modelled");
    uint64_t value = is_float || prefix == 'x' ? digits<uint64_t>(word.substr(2), 16)
                     : prefix == 'b'           ? digits<uint64_t>(word.substr(2), 2)
                                               : digits<uint64_t>(word, prefix ? 8 : 10);
    result.kind = Term::Kind::kInteger;
    result.integer = negative ? -value : value;
    return result;
  }

  Tokens tokens_;
  Module module_;
  std::vector<Variable> globals_;
  std::map<std::string, std::string> files_;
  std::string origin_;
};

}  // namespace

Module parse(std::string_view source) { return Parser(source).module(); }

}  // namespace simulator::ptx
