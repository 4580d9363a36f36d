// How the tensor cores of sm_90 add up products of floats. Every term is cut off a fixed number of bits below the
// largest exponent among them, and the sum of what is left is exact.
#pragma once
#include "floats.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_WIDE_PROCESSORS_TOO __attribute__((target_clones("avx2", "default")))
#else
#define FOR_WIDE_PROCESSORS_TOO
#endif

namespace matrices {

constexpr int STRIP = 8;                // columns that are computed together
constexpr int32_t NOT_FINITE = 4000;    // in place of an exponent
constexpr int32_t PLAIN_EXPONENT = 100;  // up to here, floats can compute the terms
typedef float Floats __attribute__((vector_size(4 * STRIP), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(4 * STRIP), aligned(4)));
typedef double Doubles __attribute__((vector_size(8 * STRIP)));
typedef int64_t Longs __attribute__((vector_size(8 * STRIP)));

// An element of A, and the row of B that it multiplies.
struct Factors {
  float a;
  int32_t a_exponent;
  const float* b;
  const int32_t* b_exponents;
};

struct Adder {
  int kept;  // bits below the largest exponent
  bool in_halves;
};

inline int32_t exponent_of_factor(float value, int least) {
  return std::isfinite(value) ? exponent_of(value, least) : NOT_FINITE;
}

inline float add_one_column(const Factors* terms, int count, int column, Adder adder, float sum) {
  int largest = std::max<int>(exponent_of(sum, adder.in_halves ? -14 : -126), adder.in_halves ? -21 : -133);
  double plain = sum;
  for (const Factors* term = terms; term < terms + count; ++term) {
    largest = std::max(largest, term->a_exponent + term->b_exponents[column]);
    plain += double(term->a) * term->b[column];
  }
  if (!std::isfinite(plain)) return plain;
  double scale = power_of_two(adder.kept - largest), total = std::trunc(sum * scale);
  for (const Factors* term = terms; term < terms + count; ++term)
    total += std::trunc(double(term->a) * term->b[column] * scale);
  total /= scale;
  if (adder.in_halves) return nearest_half(total) + 0.0;  // a zero is never negative
  int dropped = std::max(0, 23 - adder.kept);
  return bits_as<float>(bits_as<uint32_t>(float(float_toward_zero(total))) >> dropped << dropped) + 0.0f;
}

// One row, of at most 16 terms if 25 bits are kept: more would not fit an integer.
FOR_WIDE_PROCESSORS_TOO static void add_aligned(const Factors* terms, int count, int columns, Adder adder,
                                                float* sums) {
  const int64_t result_bits = -(int64_t{1} << (52 - std::min(23, adder.kept)));
  const int32_t least_of_sum = adder.in_halves ? -14 : -126, lowest = adder.in_halves ? -21 : -PLAIN_EXPONENT;
  for (int column = 0; column < columns; column += STRIP) {
    Floats& strip = *reinterpret_cast<Floats*>(sums + column);
    Integers largest = (Integers(strip) >> 23 & 0xFF) - 127;
    largest = largest > least_of_sum ? largest : least_of_sum;
    largest = strip == 0 ? int32_t{OF_ZERO} : largest;
    for (const Factors* term = terms; term < terms + count; ++term) {
      Integers exponents = *reinterpret_cast<const Integers*>(term->b_exponents + column) + term->a_exponent;
      largest = exponents > largest ? exponents : largest;
    }
    Integers is_rare = (largest > PLAIN_EXPONENT) | ((largest < -PLAIN_EXPONENT) & (largest > OF_ZERO / 2));
    uint64_t rare[STRIP / 2];
    std::memcpy(rare, &is_rare, sizeof rare);
    if (rare[0] | rare[1] | rare[2] | rare[3]) {
      for (int at = column; at < column + STRIP; ++at) sums[at] = add_one_column(terms, count, at, adder, sums[at]);
      continue;
    }
    largest = largest > lowest ? largest : lowest;
    Floats scale = Floats((127 + adder.kept - largest) << 23), unit = Floats((127 - adder.kept + largest) << 23);
    Integers products = {};
    for (const Factors* term = terms; term < terms + count; ++term)
      products += __builtin_convertvector(*reinterpret_cast<const Floats*>(term->b + column) * term->a * scale, Integers);
    Doubles total = __builtin_convertvector(products, Doubles) +
                    __builtin_convertvector(__builtin_convertvector(strip * scale, Integers), Doubles);
    if (!adder.in_halves) strip = __builtin_convertvector(Doubles(Longs(total) & result_bits), Floats) * unit;
    else
      for (int at = 0; at < STRIP; ++at) sums[column + at] = nearest_half(total[at] * unit[at]) + 0.0;
  }
}

}  // namespace matrices
