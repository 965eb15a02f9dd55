// Arithmetic on f32, f16 and bf16, single or packed. The approximate functions are computed
// exactly.
#include "instructions/decoder.h"

namespace simulator {
namespace {

using Floats = PerLane<float>;

Type float_type(Decoder& d) {
  Type type = d.type();
  if (!type.is_float() || type.format.bits < 16 || type.format.bits > 32) d.refuse("this type");
  return type;
}

// One of the floats that an operand packs, in every lane.
Floats read_part(const Warp& warp, const Operand& operand, const Format& format, int part,
                 bool ftz) {
  Floats floats;
  if (format == kF32) {
    floats = std::bit_cast<Floats>(warp.row(operand.row + part));
  } else {
    const Row& codes = warp.row(operand.row);
    for (int lane = 0; lane < kLanes; ++lane) {
      floats[lane] = widen(codes[lane] >> 16 * part & 0xffff, format);
    }
  }
  if (ftz) {
    float smallest = smallest_normal(format);
    for (float& value : floats) value = flush_below(value, smallest);
  }
  return floats;
}

// What happens to a result before it is stored.
struct Finish {
  Type type;
  bool ftz;
  bool saturates;
  bool relu;

  Finish(Decoder& d, Type result)
      : type(result), ftz(d.has("ftz")), saturates(d.has("sat")), relu(d.has("relu")) {}

  Row encode(Floats floats) const {
    if (saturates) {
      for (float& value : floats) value = value > 0 ? std::min(value, 1.0f) : 0;
    }
    if (relu) {
      for (float& value : floats) value = value < 0 ? 0 : value;
    }
    Row codes;
    if (type.format == kF32) {
      for (int lane = 0; lane < kLanes; ++lane) codes[lane] = narrow(floats[lane], kF32);
    } else {
      for (int lane = 0; lane < kLanes; ++lane) codes[lane] = narrow(floats[lane], type.format);
    }
    if (ftz) {
      uint32_t exponent = type.format.nan() >> type.format.fraction_bits
                                                   << type.format.fraction_bits;
      for (uint32_t& code : codes) code = code & exponent ? code : code & type.format.sign();
    }
    return codes;
  }

  void write(Warp& warp, const Operand& result, std::array<Row, 2>& parts) const {
    if (type.count == 2 && type.bits == 32) {
      for (int lane = 0; lane < kLanes; ++lane) parts[0][lane] |= parts[1][lane] << 16;
    }
    warp.write_row(result.row, parts[0]);
    if (type.bits == 64) warp.write_row(result.row + 1, parts[1]);
  }
};

// d = operation(sources...), in every lane and every packed part. In the mixed forms, such as
// fma.f32.bf16, all sources but the last have the second type.
template <size_t arity, class Operation>
Action lanewise(Decoder& d, Type type, Operation operation) {
  std::array<Type, arity> types;
  types.fill(arity > 1 && type.bits == 32 ? d.optional_type().value_or(type) : type);
  types.back() = type;
  if (!types[0].is_float() || types[0].count != type.count) d.refuse("this mix of types");
  Finish finish(d, type);
  Operand result = d.destination(type);
  std::array<Operand, arity> sources;
  for (size_t i = 0; i < arity; ++i) sources[i] = d.source(types[i]);
  return [=](Warp& warp) {
    std::array<Row, 2> parts;
    for (int part = 0; part < type.count; ++part) {
      std::array<Floats, arity> values;
      for (size_t i = 0; i < arity; ++i) {
        values[i] = read_part(warp, sources[i], types[i].format, part, finish.ftz);
      }
      Floats results;
      for (int lane = 0; lane < kLanes; ++lane) {
        results[lane] =
            std::apply([&](auto&... value) { return operation(value[lane]...); }, values);
      }
      parts[part] = finish.encode(results);
    }
    finish.write(warp, result, parts);
  };
}

// Sums and products of 16-bit floats round the same whether or not they pass through f32.
template <size_t arity, auto operation>
Action rounded(Decoder& d) {
  Type type = float_type(d);
  Rounding rounding = d.rounding();
  if (type.format != kF32 && rounding != Rounding::kNearest) d.refuse("this rounding");
  return with_rounding(rounding, lanewise<arity>(d, type, operation));
}

template <size_t arity, auto operation>
Action approximate(Decoder& d) {
  d.option({"approx", "full"});
  return rounded<arity, operation>(d);
}

Action multiply_add(Decoder& d) {
  Type type = float_type(d);
  if (type.format == kF32) {
    auto fused = [](float a, float b, float c) { return std::fma(a, b, c); };
    Rounding rounding = d.rounding();
    return with_rounding(rounding, lanewise<3>(d, type, fused));
  }
  d.require({"rn"});
  return lanewise<3>(d, type,
                     [](float a, float b, float c) { return round_to_odd(double{a} * b + c); });
}

template <bool greatest>
Action extreme(Decoder& d) {
  Type type = float_type(d);
  auto pick = [keeps_nan = d.has("NaN")](float a, float b) {
    uint32_t tie = greatest ? as_bits(a) & as_bits(b) : as_bits(a) | as_bits(b);  // Of +0 and -0.
    float ordered = a == b ? as_float(tie) : (a < b) == greatest ? b : a;
    return std::isnan(a) ? (keeps_nan ? a : b) : std::isnan(b) ? (keeps_nan ? b : a) : ordered;
  };
  if (d.remaining() == 3) return lanewise<2>(d, type, pick);
  return lanewise<3>(d, type, [=](float a, float b, float c) { return pick(pick(a, b), c); });
}

Action compare(Decoder& d) {
  std::string_view test = d.one_of(
      {"eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"});
  auto among = [stem = test.substr(0, 2)](std::string_view all) {
    return all.find(stem) != all.npos;
  };
  uint32_t less = among("ne lt le nu"), equal = among("eq le ge nu"), more = among("ne gt ge nu");
  uint32_t unordered = test.ends_with('u') || test == "nan";
  bool ftz = d.has("ftz");
  Type type = float_type(d);
  if (type.count != 1) d.refuse("a packed comparison");
  Operand result = d.destination(kPredicate), first = d.source(type), second = d.source(type);
  return [=](Warp& warp) {
    Floats a = read_part(warp, first, type.format, 0, ftz);
    Floats b = read_part(warp, second, type.format, 0, ftz);
    Row holds;
    for (int i = 0; i < kLanes; ++i) {
      holds[i] = a[i] < b[i] ? less : a[i] == b[i] ? equal : a[i] > b[i] ? more : unordered;
    }
    warp.write_row(result.row, holds);
  };
}

}  // namespace

InstructionTable float_instructions() {
  return {
      {"abs", rounded<1, [](float a) { return std::fabs(a); }>},
      {"add", rounded<2, std::plus<float>{}>},
      {"copysign", rounded<2, [](float sign, float a) { return std::copysign(a, sign); }>},
      {"cos", approximate<1, [](float a) { return std::cos(a); }>},
      {"div", approximate<2, std::divides<float>{}>},
      {"ex2", approximate<1, [](float a) { return std::exp2(a); }>},
      {"fma", multiply_add},
      {"lg2", approximate<1, [](float a) { return std::log2(a); }>},
      {"mad", multiply_add},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"mul", rounded<2, std::multiplies<float>{}>},
      {"neg", rounded<1, std::negate<float>{}>},
      {"rcp", approximate<1, [](float a) { return 1 / a; }>},
      {"rsqrt", approximate<1, [](float a) { return 1 / std::sqrt(a); }>},
      {"setp", compare},
      {"sin", approximate<1, [](float a) { return std::sin(a); }>},
      {"sqrt", approximate<1, [](float a) { return std::sqrt(a); }>},
      {"sub", rounded<2, std::minus<float>{}>},
      {"tanh", approximate<1, [](float a) { return std::tanh(a); }>},
  };
}

}  // namespace simulator
