// Integer and bit arithmetic. Operands arrive extended to 64 bits, and results are truncated.
#include "instructions/decoder.h"

namespace simulator {
namespace {

using Wide = __int128;

// d = operation(sources...), in every lane.
template <class Operation, class... Types>
Action lanewise(Decoder& d, Operation operation, Type result_type, Types... source_types) {
  Operand result = d.destination(result_type);
  std::tuple sources{d.source(source_types)...};
  return [=](Warp& warp) {
    Values results;
    auto compute = [&](const auto&... values) {
      for (int lane = 0; lane < kLanes; ++lane) results[lane] = operation(values[lane]...);
    };
    std::apply([&](auto... source) { compute(warp.read(source)...); }, sources);
    warp.write(result, results);
  };
}

Type integer_type(Decoder& d) {
  Type type = d.type();
  if (type.is_float()) d.refuse("this type");
  return type;
}

constexpr auto kAbsolute = [](uint64_t a) { return a >> 63 ? -a : a; };

template <auto operation>
Action unary(Decoder& d) {
  Type type = integer_type(d);
  return lanewise(d, operation, type, type);
}

template <auto operation>
Action binary(Decoder& d) {
  Type type = integer_type(d);
  return lanewise(d, operation, type, type, type);
}

// Flipping this bit makes unsigned comparison order the type's values.
uint64_t order_bias(Type type) { return uint64_t{type.is_signed()} << 63; }

template <bool greatest>
Action extreme(Decoder& d) {
  Type type = integer_type(d);
  auto pick = [bias = order_bias(type), relu = d.has("relu")](uint64_t a, uint64_t b) {
    uint64_t result = ((a ^ bias) < (b ^ bias)) == greatest ? b : a;
    return relu && int64_t(result) < 0 ? 0 : result;
  };
  return lanewise(d, pick, type, type, type);
}

template <bool adds>
Action multiply(Decoder& d) {
  std::string_view part = d.one_of({"lo", "hi", "wide"});
  Type type = integer_type(d);
  Type result = part == "wide" ? Type{type.kind, 2 * type.bits} : type;
  auto emit = [&](auto product) {
    if constexpr (adds) {
      auto sum = [=](uint64_t a, uint64_t b, uint64_t c) { return product(a, b) + c; };
      return lanewise(d, sum, result, type, type, result);
    } else {
      return lanewise(d, product, result, type, type);
    }
  };
  if (part != "hi") return emit([](uint64_t a, uint64_t b) { return a * b; });
  return emit([type](uint64_t a, uint64_t b) -> uint64_t {
    if (type.is_signed()) return Wide{int64_t(a)} * int64_t(b) >> type.bits;
    return static_cast<unsigned __int128>(a) * b >> type.bits;
  });
}

// Division by zero does not trap on a GPU. It gives all ones.
template <bool remainder>
Action divide(Decoder& d) {
  Type type = integer_type(d);
  auto operation = [type](uint64_t a, uint64_t b) -> uint64_t {
    if (b == 0) return ~uint64_t{0};
    if (!type.is_signed()) return remainder ? a % b : a / b;
    if (int64_t(b) == -1) return remainder ? 0 : -a;
    return remainder ? int64_t(a) % int64_t(b) : int64_t(a) / int64_t(b);
  };
  return lanewise(d, operation, type, type, type);
}

Action shift_left(Decoder& d) {
  Type type = integer_type(d);
  return lanewise(
      d, [](uint64_t a, uint64_t by) { return by < 64 ? a << by : 0; }, type, type, kU32);
}

Action shift_right(Decoder& d) {
  Type type = integer_type(d);
  auto shift = [is_signed = type.is_signed()](uint64_t a, uint64_t by) {
    uint64_t fill = is_signed ? -(a >> 63) : 0;
    return (by < 64 ? (a ^ fill) >> by : 0) ^ fill;
  };
  return lanewise(d, shift, type, type, kU32);
}

Action funnel_shift(Decoder& d) {
  bool left = d.one_of({"l", "r"}) == "l";
  bool clamps = d.one_of({"clamp", "wrap"}) == "clamp";
  d.require({"b32"});
  auto shift = [=](uint64_t low, uint64_t high, uint64_t by) {
    by = clamps ? std::min<uint64_t>(by, 32) : by % 32;
    return left ? (high << 32 | low) << by >> 32 : (high << 32 | low) >> by;
  };
  return lanewise(d, shift, kU32, kU32, kU32, kU32);
}

uint64_t low_bits(uint64_t count) { return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0}; }

Action extract_field(Decoder& d) {
  Type type = integer_type(d);
  auto extract = [type](uint64_t a, uint64_t start, uint64_t length) -> uint64_t {
    start &= 0xff, length &= 0xff;
    if (length == 0) return 0;
    bool negative = type.is_signed() && a >> std::min<uint64_t>(start + length - 1, 63) & 1;
    uint64_t fill = negative ? ~uint64_t{0} : 0;
    return ((start < 64 ? (a ^ fill) >> start : 0) & low_bits(length)) ^ fill;
  };
  return lanewise(d, extract, type, type, kU32, kU32);
}

Action insert_field(Decoder& d) {
  Type type = integer_type(d);
  auto insert = [](uint64_t field, uint64_t base, uint64_t start, uint64_t length) {
    if ((start &= 0xff) >= 64) return base;
    uint64_t mask = low_bits(length & 0xff) << start;
    return (base & ~mask) | (field << start & mask);
  };
  return lanewise(d, insert, type, type, type, kU32, kU32);
}

Action bit_mask(Decoder& d) {
  bool clamps = d.one_of({"clamp", "wrap"}) == "clamp";
  d.require({"b32"});
  auto mask = [=](uint64_t start, uint64_t width) {
    auto limit = [=](uint64_t bits) { return clamps ? std::min<uint64_t>(bits, 32) : bits % 32; };
    return low_bits(limit(width)) << limit(start);
  };
  return lanewise(d, mask, kU32, kU32, kU32);
}

Action population_count(Decoder& d) {
  return lanewise(d, [](uint64_t a) { return std::popcount(a); }, kU32, integer_type(d));
}

Action leading_zeros(Decoder& d) {
  Type type = integer_type(d);
  return lanewise(d, [type](uint64_t a) { return type.bits - std::bit_width(a); }, kU32, type);
}

Action find_highest_bit(Decoder& d) {
  Type type = integer_type(d);
  auto find = [type, as_shift = d.has("shiftamt")](uint64_t a) {
    int position = int(std::bit_width(type.is_signed() && a >> 63 ? ~a : a)) - 1;
    return as_shift && position >= 0 ? type.bits - 1 - position : position;
  };
  return lanewise(d, find, kU32, type);
}

Action reverse_bits(Decoder& d) {
  Type type = integer_type(d);
  auto reverse = [type](uint64_t a) {
    uint64_t result = 0;
    for (int bit = 0; bit < type.bits; ++bit) result = result << 1 | (a >> bit & 1);
    return result;
  };
  return lanewise(d, reverse, type, type);
}

Action permute_bytes(Decoder& d) {
  d.require({"b32"});
  auto permute = [](uint64_t low, uint64_t high, uint64_t selectors) {
    uint64_t result = 0;
    for (int position = 0; position < 4; ++position, selectors >>= 4) {
      uint64_t byte = (high << 32 | low) >> 8 * (selectors & 7) & 0xff;
      result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * position;
    }
    return result;
  };
  return lanewise(d, permute, kU32, kU32, kU32, kU32);
}

Action lookup_logic(Decoder& d) {
  d.require({"b32"});
  auto apply = [](uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
    uint64_t result = 0;
    for (int row = 0; row < 8; ++row) {
      result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  };
  return lanewise(d, apply, kU32, kU32, kU32, kU32, kU32);
}

Action select(Decoder& d) {
  Type type = d.type();
  auto pick = [](uint64_t a, uint64_t b, uint64_t first) { return first ? a : b; };
  return lanewise(d, pick, type, type, type, kPredicate);
}

Action compare(Decoder& d) {
  std::string_view test = d.one_of({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"});
  auto among = [test](std::string_view tests) -> uint64_t {
    return tests.find(test) != tests.npos;
  };
  uint64_t less = among("ne lt le lo ls"), equal = among("eq le ge ls hs"),
           more = among("ne gt ge hi hs");
  Type type = integer_type(d);
  auto holds = [=, bias = order_bias(type)](uint64_t a, uint64_t b) {
    return a == b ? equal : (a ^ bias) < (b ^ bias) ? less : more;
  };
  std::string_view join = d.option({"and", "or", "xor"});
  if (join.empty()) return lanewise(d, holds, kPredicate, type, type);
  uint64_t truth_table = join == "and" ? 0b100 : join == "or" ? 0b110 : 0b010;
  auto joined = [=](uint64_t a, uint64_t b, uint64_t c) {
    return truth_table >> (holds(a, b) + c);
  };
  return lanewise(d, joined, kPredicate, type, type, kPredicate);
}

Action pack(Decoder& d, Type type, Operand result) {
  Type part{'b', type.bits / static_cast<int>(d.next_length())};
  return [=, parts = d.sources(part)](Warp& warp) {
    Values packed{};
    for (size_t i = 0; i < parts.size(); ++i) {
      Values values = warp.read(parts[i]);
      for (int lane = 0; lane < kLanes; ++lane) packed[lane] |= values[lane] << i * part.bits;
    }
    warp.write(result, packed);
  };
}

Action unpack(Decoder& d, Type type) {
  Type part{'b', type.bits / static_cast<int>(d.next_length())};
  std::vector<Operand> parts = d.destinations(part);
  return [=, source = d.source(type)](Warp& warp) {
    Values values = warp.read(source);
    for (const Operand& result : parts) {
      warp.write(result, values);
      for (uint64_t& value : values) value >>= part.bits;
    }
  };
}

Action move(Decoder& d) {
  Type type = d.type();
  if (d.next_length() > 1) return unpack(d, type);
  Operand result = d.destination(type);
  if (d.next_length() > 1) return pack(d, type, result);
  return [=, source = d.source(type)](Warp& warp) { warp.write(result, warp.read(source)); };
}

Action convert_address(Decoder& d) {
  bool to_space = d.has("to");
  Space space = d.space();
  uint64_t window = space == Space::kShared || space == Space::kCluster ? kSharedWindow
                    : space == Space::kLocal                            ? kLocalWindow
                                                                        : 0;
  d.require({"u64"});
  auto shift = [by = to_space ? -window : window](uint64_t address) { return address + by; };
  return lanewise(d, shift, kU64, kU64);
}

Action map_to_block(Decoder& d) {
  uint64_t window = d.has("shared::cluster") ? 0 : kSharedWindow;
  Type type = integer_type(d);
  auto map = [=](uint64_t address, uint64_t rank) {
    return window + shared_address(rank, shared_offset(address));
  };
  return lanewise(d, map, type, type, kU32);
}

}  // namespace

InstructionTable integer_instructions() {
  return {
      {"abs", unary<kAbsolute>},
      {"add", binary<std::plus<uint64_t>{}>},
      {"and", binary<std::bit_and<uint64_t>{}>},
      {"bfe", extract_field},
      {"bfi", insert_field},
      {"bfind", find_highest_bit},
      {"bmsk", bit_mask},
      {"brev", reverse_bits},
      {"clz", leading_zeros},
      {"cvta", convert_address},
      {"div", divide<false>},
      {"lop3", lookup_logic},
      {"mad", multiply<true>},
      {"mapa", map_to_block},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"mov", move},
      {"mul", multiply<false>},
      {"neg", unary<std::negate<uint64_t>{}>},
      {"not", unary<std::bit_not<uint64_t>{}>},
      {"or", binary<std::bit_or<uint64_t>{}>},
      {"popc", population_count},
      {"prmt", permute_bytes},
      {"rem", divide<true>},
      {"selp", select},
      {"setp", compare},
      {"shf", funnel_shift},
      {"shl", shift_left},
      {"shr", shift_right},
      {"sub", binary<std::minus<uint64_t>{}>},
      {"xor", binary<std::bit_xor<uint64_t>{}>},
  };
}

}  // namespace simulator
