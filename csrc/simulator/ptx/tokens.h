// Splits PTX text into words, numbers, strings and punctuation.
#pragma once

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

#include "finding.h"

namespace simulator::ptx {

class Tokens {
 public:
  explicit Tokens(std::string_view source) : source_(source) { advance(); }

  bool done() const { return token_.empty(); }
  std::string_view peek() const { return token_; }
  int line() const { return line_; }
  bool at_number() const { return !done() && std::isdigit(static_cast<uint8_t>(token_[0])); }
  bool at_directive() const { return token_.starts_with('.'); }

  std::string_view next() {
    if (done()) refuse("the text ends early");
    std::string_view token = token_;
    advance();
    return token;
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse(text("expected '", token, "', found '", token_, "'"));
  }

  void skip_rest_of(int line) {
    while (!done() && line_ == line) advance();
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    fail("cannot read PTX line ", line_, ": ", reason);
  }

 private:
  static bool in_word(char c) {
    return std::isalnum(static_cast<uint8_t>(c)) || c == '_' || c == '$' || c == '%' || c == '.';
  }

  std::string_view rest() const { return source_.substr(position_); }

  void skip_to(size_t end) {
    end = std::min(end, source_.size());
    line_ += std::count(source_.begin() + position_, source_.begin() + end, '\n');
    position_ = end;
  }

  void skip_space_and_comments() {
    while (position_ < source_.size()) {
      if (rest().starts_with("//")) {
        skip_to(source_.find('\n', position_));
      } else if (rest().starts_with("/*")) {
        skip_to(std::min(source_.find("*/", position_), source_.size()) + 2);
      } else if (rest()[0] == '\0' || std::isspace(static_cast<uint8_t>(rest()[0]))) {
        skip_to(position_ + 1);
      } else {
        return;
      }
    }
  }

  size_t token_length() const {
    std::string_view ahead = rest();
    if (ahead.empty()) return 0;
    if (ahead[0] == '"') return std::min(ahead.find('"', 1), ahead.size() - 1) + 1;
    size_t length = 0;
    while (length < ahead.size()) {
      if (ahead.substr(length).starts_with("::")) {
        length += 2;
      } else if (in_word(ahead[length])) {
        ++length;
      } else {
        break;
      }
    }
    return std::max<size_t>(length, 1);
  }

  void advance() {
    skip_space_and_comments();
    token_ = rest().substr(0, token_length());
    position_ += token_.size();
  }

  std::string_view source_;
  std::string_view token_;
  size_t position_ = 0;
  int line_ = 1;
};

}  // namespace simulator::ptx
