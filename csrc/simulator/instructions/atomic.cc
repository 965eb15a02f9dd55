// atom and red.
#include "instructions/semantics.h"

namespace simulator {
namespace {

Reduction float_sum(Type type) {
  if (type.format.bits < 16 || type.format.bits > 32) fail("a sum of this type is not modelled");
  return [type](uint64_t old, uint64_t operand) {
    const Format& format = type.format;
    uint32_t mask = format.sign() | format.nan();
    uint64_t sums = 0;
    for (int shift = 0; shift < type.bits; shift += format.bits) {
      float sum = widen(old >> shift & mask, format) + widen(operand >> shift & mask, format);
      sums |= uint64_t{narrow(sum, format)} << shift;
    }
    return sums;
  };
}

struct Atomic {
  Semantics semantics;
  Space space;
  Type type;
  Reduction reduce;  // Empty for a compare-and-swap.
  std::vector<Operand> results = {};
  Address address = {};
  std::vector<Operand> operands = {};
  std::optional<Operand> replacement = {};

  void operator()(Warp& warp) const {
    size_t element = type.bits / 8, size = element * operands.size();
    Values addresses = address.read(warp),
           replacements = warp.read(replacement.value_or(operands[0]));
    std::vector<Values> values;  // Each operand, and then the old value in its place.
    for (const Operand& operand : operands) values.push_back(warp.read(operand));
    bool changed = false;
    for (int lane : Lanes{warp.active}) {
      uint8_t* bytes = locate(space, addresses[lane], size, size, warp.access(Mode::kAtomicWrite));
      if (!results.empty()) semantics.observe(warp, bytes);
      semantics.publish(warp, bytes, true);
      for (Values& value : values) {
        uint64_t old = load_bits(bytes, element);
        uint64_t updated = reduce               ? reduce(old, value[lane])
                           : old == value[lane] ? replacements[lane]
                                                : old;
        std::memcpy(bytes, &updated, element);
        changed |= load_bits(bytes, element) != old;
        value[lane] = old;
        bytes += element;
      }
    }
    for (size_t i = 0; i < results.size(); ++i) warp.write(results[i], values[i]);
    if (changed || results.empty()) return warp.grid().note_progress();
    note_poll(warp, addresses, values[0]);
  }
};

template <bool returns_old>
Action atomic(Decoder& d) {
  std::string_view operation =
      d.one_of({"add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"});
  bool has_policy = take_cache_hints(d);
  d.has("noftz");
  d.option({"v2", "v4", "v8"});
  Type type = d.type();
  Atomic action{Semantics(d), d.space(), type,
                operation == "cas" ? nullptr : reduction(operation, type)};
  // On global memory, red.async differs only in that its thread does not wait for the release.
  if (!returns_old && action.space == Space::kGlobal) d.has("async");
  if (returns_old) action.results = d.destinations(type);
  action.address = d.address();
  action.operands = d.sources(type);
  if (returns_old && action.results.size() != action.operands.size()) {
    fail("the vectors differ in length");
  }
  if (operation == "cas") action.replacement = d.source(type);
  if (has_policy) d.source(kU64);
  return action;
}

}  // namespace

Reduction reduction(std::string_view operation, Type type) {
  if (type.is_float() && operation == "add") return float_sum(type);
  if (type.is_float()) fail("a float .", operation, " is not modelled");
  auto less = [type](uint64_t a, uint64_t b) {
    a <<= 64 - type.bits, b <<= 64 - type.bits;
    return type.is_signed() ? int64_t(a) < int64_t(b) : a < b;
  };
  if (operation == "min") return [=](uint64_t old, uint64_t b) { return less(old, b) ? old : b; };
  if (operation == "max") return [=](uint64_t old, uint64_t b) { return less(old, b) ? b : old; };
  if (operation == "inc") return [](uint64_t old, uint64_t b) { return old >= b ? 0 : old + 1; };
  if (operation == "dec") {
    return [](uint64_t old, uint64_t b) { return !old || old > b ? b : old - 1; };
  }
  if (operation == "exch") return [](uint64_t, uint64_t b) { return b; };
  if (operation == "and") return std::bit_and<uint64_t>{};
  if (operation == "or") return std::bit_or<uint64_t>{};
  if (operation == "xor") return std::bit_xor<uint64_t>{};
  return std::plus<uint64_t>{};
}

InstructionTable atomic_instructions() { return {{"atom", atomic<true>}, {"red", atomic<false>}}; }

}  // namespace simulator
