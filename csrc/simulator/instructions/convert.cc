// cvt, between integers and floats of every width.
#include "instructions/decoder.h"

namespace simulator {
namespace {

template <class Conversion>
Action lanewise(Decoder& d, Type to, Type from, Conversion convert) {
  Operand result = d.destination(to), source = d.source(from);
  return [=](Warp& warp) {
    Values values = warp.read(source);
    for (uint64_t& value : values) value = convert(value);
    warp.write(result, values);
  };
}

// Holds every 64-bit integer exactly.
using Exact = long double;

Exact exact(uint64_t value, Type type) {
  return type.is_signed() ? Exact(int64_t(value)) : Exact(value);
}

uint64_t clamp_to(Type type, Exact value) {
  if (std::isnan(value)) return type.bits == 64 ? uint64_t{1} << 63 : 0;
  Exact limit = std::ldexp(Exact{1}, type.bits - type.is_signed());
  value = std::clamp(value, type.is_signed() ? -limit : 0, limit - 1);
  return type.is_signed() ? uint64_t(int64_t(value)) : uint64_t(value);
}

using ToInteger = float (*)(float);

ToInteger integer_rounding(std::string_view name) {
  if (name == "rni") return [](float value) { return std::nearbyint(value); };
  if (name == "rzi") return [](float value) { return std::trunc(value); };
  if (name == "rmi") return [](float value) { return std::floor(value); };
  if (name == "rpi") return [](float value) { return std::ceil(value); };
  return nullptr;
}

float flush_limit(Decoder& d) { return d.has("ftz") ? smallest_normal(kF32) : 0; }

Action integer_to_integer(Decoder& d, Type to, Type from) {
  if (!d.has("sat")) return lanewise(d, to, from, std::identity{});
  return lanewise(d, to, from, [=](uint64_t value) { return clamp_to(to, exact(value, from)); });
}

Action integer_to_float(Decoder& d, Type to, Type from) {
  Rounding rounding = d.rounding();
  if (to.format == kF32) {
    auto convert = [=](uint64_t value) { return as_bits(static_cast<float>(exact(value, from))); };
    return with_rounding(rounding, lanewise(d, to, from, convert));
  }
  if (from.bits == 64) d.refuse("this conversion");
  return lanewise(d, to, from, [=](uint64_t value) {
    return narrow(round_to_odd(exact(value, from)), to.format, rounding);
  });
}

Action float_to_integer(Decoder& d, Type to, Type from) {
  ToInteger round = integer_rounding(d.one_of({"rni", "rzi", "rmi", "rpi"}));
  d.has("sat");  // These conversions always saturate.
  return lanewise(d, to, from, [=, smallest = flush_limit(d)](uint64_t code) {
    return clamp_to(to, round(flush_below(widen(code, from.format), smallest)));
  });
}

// Rounds one float to the result's format.
struct Narrowing {
  Format format;
  Rounding rounding;
  ToInteger to_integer;
  float smallest;
  bool keep_finite, saturates, relu;

  Narrowing(Decoder& d, Type to)
      : format(to.format),
        rounding(d.rounding()),
        to_integer(integer_rounding(d.option({"rni", "rzi", "rmi", "rpi"}))),
        smallest(flush_limit(d)),
        keep_finite(format != kF32 && d.has("satfinite")),
        saturates(d.has("sat")),
        relu(d.has("relu")) {}

  uint64_t operator()(float value) const {
    value = flush_below(value, smallest);
    if (to_integer) value = to_integer(value);
    if (saturates) value = value > 0 ? std::min(value, 1.0f) : 0;
    if (relu && value <= 0) value = 0;
    return narrow(value, format, rounding, keep_finite);
  }
};

Action pack_pair(Decoder& d, Type to, Narrowing narrowing) {
  Operand result = d.destination(to), upper = d.source(kFloat), lower = d.source(kFloat);
  return [=](Warp& warp) {
    Values pairs;
    for (int lane = 0; lane < kLanes; ++lane) {
      pairs[lane] = narrowing(as_float(warp.row(upper.row)[lane])) << to.format.bits |
                    narrowing(as_float(warp.row(lower.row)[lane]));
    }
    warp.write(result, pairs);
  };
}

Action float_to_float(Decoder& d, Type to, Type from) {
  Narrowing narrowing(d, to);
  if (to.count == 2 && from.format == kF32 && from.count == 1) return pack_pair(d, to, narrowing);
  if (to.count != from.count) d.refuse("this conversion");
  return lanewise(d, to, from, [=](uint64_t codes) {
    uint64_t result = 0;
    for (int part = 0; part < to.count; ++part, codes >>= from.format.bits) {
      uint32_t code = codes & (from.format.sign() | from.format.nan());
      result |= narrowing(widen(code, from.format)) << part * to.format.bits;
    }
    return result;
  });
}

// The only use of f64 that is modelled: it is how printf takes a float.
Action float_to_double(Decoder& d, Type to, Type from) {
  if (!from.is_float() || from.count != 1 || from.bits > 32) d.refuse("this use of f64");
  return lanewise(d, to, from, [=](uint64_t code) {
    return std::bit_cast<uint64_t>(double{widen(code, from.format)});
  });
}

Action convert(Decoder& d) {
  Type to = d.type(), from = d.type();
  if (to.format.bits == 64 || from.format.bits == 64) return float_to_double(d, to, from);
  if (to.is_float() && from.is_float()) return float_to_float(d, to, from);
  if (to.count != 1 || from.count != 1) d.refuse("this conversion");
  if (to.is_float()) return integer_to_float(d, to, from);
  return from.is_float() ? float_to_integer(d, to, from) : integer_to_integer(d, to, from);
}

}  // namespace

InstructionTable convert_instructions() { return {{"cvt", convert}}; }

}  // namespace simulator
