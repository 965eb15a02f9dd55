// The narrow float formats, and rounding to them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace simulator {

struct Format {
  int bits;
  int fraction_bits;
  uint32_t largest;  // The code of the largest finite value.
  bool has_infinity;

  int bias() const { return (1 << (bits - fraction_bits - 2)) - 1; }
  uint32_t sign() const { return 1u << (bits - 1); }
  uint32_t nan() const { return sign() - 1; }
  bool operator==(const Format&) const = default;
};

inline constexpr Format kF32{32, 23, 0x7f7fffff, true};
inline constexpr Format kF16{16, 10, 0x7bff, true};
inline constexpr Format kBf16{16, 7, 0x7f7f, true};
inline constexpr Format kE5M2{8, 2, 0x7b, true};
inline constexpr Format kE4M3{8, 3, 0x7e, false};

enum class Rounding { kNearest, kZero, kDown, kUp };

inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t as_bits(float value) { return std::bit_cast<uint32_t>(value); }

inline float widen(uint32_t code, const Format& format) {
  if (format.bias() == kF32.bias()) return as_float(code << (32 - format.bits));
  uint32_t magnitude = code & format.nan();
  float rebias = as_float((2 * kF32.bias() - format.bias()) << kF32.fraction_bits);
  float value = as_float(magnitude << (kF32.fraction_bits - format.fraction_bits)) * rebias;
  if (magnitude > format.largest) {
    value = format.has_infinity && magnitude == format.largest + 1 ? INFINITY : NAN;
  }
  return code & format.sign() ? -value : value;
}

[[gnu::always_inline]] inline uint32_t narrow(float value, const Format& format,
                                              Rounding rounding = Rounding::kNearest,
                                              bool keep_finite = false) {
  if (std::isnan(value)) return format.nan();
  if (format == kF32) return as_bits(value);
  if (format == kBf16 && rounding == Rounding::kNearest && !keep_finite) {  // The usual case.
    return (as_bits(value) + 0x7fff + (as_bits(value) >> 16 & 1)) >> 16;
  }
  bool negative = std::signbit(value);
  uint32_t sign = negative ? format.sign() : 0;
  if (std::isinf(value)) return sign | (format.largest + !keep_finite);
  uint32_t magnitude = as_bits(value) & kF32.nan();
  int stored_exponent = std::max<int>(magnitude >> kF32.fraction_bits, 1);
  uint64_t significand = magnitude - ((stored_exponent - 1) << kF32.fraction_bits);
  int exponent = stored_exponent - kF32.bias() + format.bias();
  int shift = std::min(kF32.fraction_bits - format.fraction_bits + std::max(1 - exponent, 0), 40);
  uint32_t code = (std::max(exponent - 1, 0) << format.fraction_bits) + (significand >> shift);
  uint64_t rest = significand & ((uint64_t{1} << shift) - 1);
  bool away = rounding == (negative ? Rounding::kDown : Rounding::kUp);
  bool nearest = rounding == Rounding::kNearest;
  code += nearest ? rest + (code & 1) > uint64_t{1} << (shift - 1) : away && rest;
  return sign | std::min(code, format.largest + (!keep_finite && (nearest || away)));
}

// Rounding this float to a narrower format gives what rounding the double would have given.
inline float round_to_odd(double value) {
  float nearest = static_cast<float>(value);
  if (nearest == value || !std::isfinite(nearest) || as_bits(nearest) & 1) return nearest;
  return std::nextafter(nearest, value > nearest ? INFINITY : -INFINITY);
}

inline float flush_below(float value, float smallest) {
  return std::fabs(value) < smallest ? std::copysign(0.0f, value) : value;
}

inline float smallest_normal(const Format& format) {
  return widen(1u << format.fraction_bits, format);
}

}  // namespace simulator
