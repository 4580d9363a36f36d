// The formats that tensor cores and copy engines compute in.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace matrices {

enum Format : uint16_t { F16, BF16, TF32, F32, E4M3, E5M2, F64, SIGNED, UNSIGNED };

template <class To, class From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct Fields {
  int exponent, mantissa, unused;
  int least() const { return 2 - (1 << (exponent - 1)); }
};
constexpr Fields FIELDS[] = {{5, 10, 0}, {8, 7, 0}, {8, 10, 13}, {8, 23, 0}, {4, 3, 0}, {5, 2, 0}};
constexpr int16_t OF_ZERO = -1000;  // an exponent below that of any product

inline double power_of_two(int exponent) { return bits_as<double>(uint64_t(exponent + 1023) << 52); }

template <Format format>
double decode_float(uint64_t bits) {
  constexpr Fields fields = FIELDS[format];
  constexpr int ones = (1 << fields.exponent) - 1, unit = 1 << fields.mantissa;
  bits >>= fields.unused;
  int mantissa = bits % unit, exponent = bits / unit & ones;
  double size =
      (exponent ? mantissa + unit : 2 * mantissa) * power_of_two(exponent + fields.least() - 1 - fields.mantissa);
  if (exponent == ones && (format != E4M3 || mantissa == unit - 1)) size = mantissa ? NAN : INFINITY;
  return bits_as<double>(bits_as<uint64_t>(size) | bits >> (fields.exponent + fields.mantissa) << 63);
}

// The hardware does not normalise a subnormal.
inline int16_t exponent_of(double value, int least) {
  return value == 0 ? OF_ZERO : std::max(int(bits_as<uint64_t>(value) >> 52 & 0x7FF) - 1023, least);
}

inline double nearest_half(double value) {
  if (!(std::fabs(value) < 65520)) return value * INFINITY;
  double large = power_of_two(std::max<int>(exponent_of(value, -14), -14) + 42);
  return std::copysign(std::fabs(value) + large - large, value);
}

inline double float_toward_zero(double value) {
  if (!(std::fabs(value) < 0x1p128)) return value * INFINITY;
  if (std::fabs(value) < 0x1p-126) return int32_t(value * 0x1p149) * 0x1p-149;
  return bits_as<double>(bits_as<uint64_t>(value) >> 29 << 29);
}

inline uint64_t encode(Format format, double value) {
  if (format == F64) return bits_as<uint64_t>(value);
  if (format == SIGNED) return uint32_t(int64_t(value));
  if (value != value) return format == F32 ? 0x7FFFFFFF : 0x7FFF;
  if (format == F32) return bits_as<uint32_t>(float(value));
  double size = std::min(std::fabs(nearest_half(value)), 65536.0);
  uint64_t bits = size < 0x1p-14 ? int(size * 0x1p24) : (bits_as<uint64_t>(size) >> 42) - ((1023 - 15) << 10);
  return std::signbit(value) << 15 | bits;
}

}  // namespace matrices
