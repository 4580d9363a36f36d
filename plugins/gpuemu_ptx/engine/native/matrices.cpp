// The tensor cores, with the bits of sm_90. matrices/products.py describes each instruction.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>

#include "lanes.h"
#include "sums.h"

namespace matrices {
namespace {

enum Method : uint16_t { ALIGNED, ALIGNED_THEN_ADD, FLOATS, DOUBLES, WRAPPING, CLAMPING, XOR };

struct Fragment {
  Format format;
  uint16_t width, slot, count;
  uint16_t lane_steps[5], element_steps[7];  // through the matrix, row by row
};

struct Product {
  Fragment d, a, b, c, metadata;
  uint16_t m, n, k;
  Method method;
  uint16_t second_pass, rounding, metadata_lane;
};

constexpr int MOST_ELEMENTS = 16 * 256, MOST_TERMS = 256, MOST_COLUMNS = 32;

// Fragments. A double holds every element exactly.

struct Matrix {
  double values[MOST_ELEMENTS];
  bool undefined[MOST_ELEMENTS];
};

void add_up(const uint16_t* steps, int count, uint16_t* places) {
  places[0] = 0;
  for (int size = 1; size < count; size *= 2, ++steps)
    for (int index = 0; index < size; ++index) places[size + index] = places[index] + *steps;
}

// Calls `visit(lane, slot, shift, place)` for each element. Of lanes with the same place, `chosen` says which count.
template <class Visit>
void for_each_element(const Fragment& fragment, int chosen, Visit visit) {
  uint16_t lanes[32], elements[128];
  add_up(fragment.lane_steps, 32, lanes);
  add_up(fragment.element_steps, fragment.count, elements);
  int spare = (fragment.lane_steps[0] ? 0 : 1) | (fragment.lane_steps[1] ? 0 : 2),
      stride = std::min<int>(fragment.width, 32);
  for (int element = 0; element < fragment.count; ++element) {
    int slot = fragment.slot + element * stride / 32, shift = element * stride % 32;
    for (int lane = 0; lane < 32; ++lane)
      if ((lane & spare) == chosen) visit(lane, slot, shift, lanes[lane] + elements[element]);
  }
}

uint64_t mask_of(const Fragment& fragment) { return ~uint64_t{0} >> (64 - fragment.width); }

void gather(const Fragment& fragment, Lane* const lanes[32], Matrix& matrix, int chosen = 0) {
  uint64_t mask = mask_of(fragment), sign = mask / 2 + 1;
  auto by = [&](auto decode) {
    for_each_element(fragment, chosen, [&](int lane, int slot, int shift, int place) {
      matrix.values[place] = decode(lanes[lane]->value[slot] >> shift & mask);
      matrix.undefined[place] = lanes[lane]->undefined[slot] >> shift & mask;
    });
  };
  switch (fragment.format) {
    case F16:
      return by([](uint64_t bits) { return decode_float<F16>(bits); });
    case F32:
      return by([](uint64_t bits) { return double(bits_as<float>(uint32_t(bits))); });
    case F64:
      return by([](uint64_t bits) { return bits_as<double>(bits); });
    case BF16:
      return by([](uint64_t bits) { return decode_float<BF16>(bits); });
    case TF32:
      return by([](uint64_t bits) { return decode_float<TF32>(bits); });
    case E4M3:
      return by([](uint64_t bits) { return decode_float<E4M3>(bits); });
    case E5M2:
      return by([](uint64_t bits) { return decode_float<E5M2>(bits); });
    case SIGNED:
      return by([=](uint64_t bits) { return double(int64_t((bits ^ sign) - sign)); });
    case UNSIGNED:
      return by([](uint64_t bits) { return double(int64_t(bits)); });
  }
}

void scatter(const Fragment& fragment, const Matrix& matrix, Lane* const lanes[32]) {
  uint64_t mask = mask_of(fragment);
  for_each_element(fragment, 0, [&](int lane, int slot, int shift, int place) {
    uint64_t &value = lanes[lane]->value[slot], &undefined = lanes[lane]->undefined[slot];
    value = (shift ? value : 0) | encode(fragment.format, matrix.values[place]) << shift;
    undefined = (shift ? undefined : 0) | (matrix.undefined[place] ? mask << shift : 0);
  });
}

// The sums that sums.h does not have. Each works on a strip of one row, which the compiler can vectorise.

struct Term {
  double a;
  const double* b;
};

// sm_90 has no such instruction, so the assembler computes mma.m8n8k4 of halves in floats.
void add_floats(const Term* terms, bool by_pairs, double* sums) {
  for (int n = 0; n < STRIP; ++n) {
    float p[4], c = sums[n];
    for (int k = 0; k < 4; ++k) p[k] = terms[k].a * terms[k].b[n];
    sums[n] = by_pairs ? c + (p[0] + p[1]) + (p[2] + p[3]) : 0.0f + p[0] + p[1] + p[2] + p[3] + c;
  }
}

// The payload of a NaN goes through, and processors differ in whose.
double fused(double a, double b, double c) {
  for (double operand : {b, c, a})
    if (operand != operand) return bits_as<double>(bits_as<uint64_t>(operand) | uint64_t{1} << 51);
  double result = std::fma(a, b, c);
  return result == result ? result : bits_as<double>(uint64_t{0xFFF8} << 48);
}

void add_doubles(const Term* terms, int count, int rounding, double* sums) {
  constexpr int MODES[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  if (rounding) std::fesetround(MODES[rounding]);
  for (int n = 0; n < STRIP; ++n) {
    volatile double sum = sums[n];  // keeps the arithmetic between the changes of mode
    for (const Term* term = terms; term < terms + count; ++term) sum = fused(term->a, term->b[n], sum);
    sums[n] = sum;
  }
  if (rounding) std::fesetround(FE_TONEAREST);
}

void add_integers(const Term* terms, int count, Method method, double* sums) {
  for (const Term* term = terms; term < terms + count; ++term)
    for (int n = 0; n < STRIP; ++n) sums[n] += method == XOR ? term->a != term->b[n] : term->a * term->b[n];
  if (method == CLAMPING)
    for (int n = 0; n < STRIP; ++n) sums[n] = std::clamp<double>(sums[n], INT32_MIN, INT32_MAX);
}

void add_terms(const Product& product, const Term* terms, double* sums) {
  if (product.method == FLOATS) add_floats(terms, product.c.format == F16 && product.d.format == F16, sums);
  else if (product.method == DOUBLES) add_doubles(terms, product.k, product.rounding, sums);
  else add_integers(terms, product.k, product.method, sums);
}

void add_factors(const Product& product, const Factors* terms, double* sums) {
  Adder adder{25, product.c.format == F16 && product.d.format == F16};
  int count = product.second_pass ? product.k / 2 : product.k;
  bool is_apart = product.method == ALIGNED_THEN_ADD;
  float row[MOST_COLUMNS];
  for (int n = 0; n < product.n; ++n) row[n] = is_apart ? 0 : sums[n];
  for (const Factors* first = terms; first < terms + product.k; first += count)
    add_aligned(first, count, product.n, adder, row);
  for (int n = 0; n < product.n; ++n) sums[n] = is_apart ? sums[n] + row[n] : row[n];
}

// The row of B that the `k`th stored element of a row of A multiplies.
int partner(const Product& product, const Matrix& metadata, int row, int k, bool& undefined) {
  if (product.method == FLOATS) return row / 8 * 4 + k;
  if (!product.metadata.count) return k;
  int index = row * product.k + k, width = product.a.width;
  int field = width == 32 ? 2 * index : width == 4 ? index / 2 : index, position = metadata.values[field];
  undefined |= metadata.undefined[field];
  if (width == 32) return 2 * k + position / 2;
  return width == 4 ? k / 4 * 8 + 2 * position + k % 2 : k / 2 * 4 + position;
}

void multiply(const Product& product, Lane* const lanes[32]) {
  static Matrix a, b, sums, metadata;  // too large for a thread's stack
  static float b_floats[MOST_ELEMENTS];
  static int32_t b_exponents[MOST_ELEMENTS];
  static Term terms[MOST_TERMS];
  static Factors factors[MOST_TERMS];
  gather(product.a, lanes, a);
  gather(product.b, lanes, b);
  gather(product.c, lanes, sums);
  if (product.metadata.count) gather(product.metadata, lanes, metadata, product.metadata_lane);
  bool aligns = product.method == ALIGNED || product.method == ALIGNED_THEN_ADD;
  int least = product.a.format == BF16 || product.a.format == TF32 ? -126 : -14;
  for (int place = 0; aligns && place < 32 * product.b.count; ++place)
    b_exponents[place] = exponent_of_factor(b_floats[place] = b.values[place], least);
  for (int row = 0; row < product.m; ++row) {
    bool row_undefined = false;
    uint64_t columns_undefined[MOST_COLUMNS / STRIP] = {};
    int ends[] = {0, product.k / 2}, place = row * product.n;
    for (int k = 0; k < product.k; ++k) {
      int from_a = row * product.k + k, from_b = partner(product, metadata, row, k, row_undefined) * product.n;
      double value = a.values[from_a];
      if (!aligns) terms[k] = {value, b.values + from_b};
      else
        factors[ends[bool(k & product.second_pass)]++] = {float(value), exponent_of_factor(value, least),
                                                          b_floats + from_b, b_exponents + from_b};
      for (int column = 0; column < product.n; column += STRIP) {
        uint64_t strip;
        std::memcpy(&strip, b.undefined + from_b + column, STRIP);
        columns_undefined[column / STRIP] |= strip;
      }
      row_undefined |= a.undefined[from_a];
    }
    if (aligns) add_factors(product, factors, sums.values + place);
    for (int column = 0; !aligns && column < product.n; column += STRIP) {
      add_terms(product, terms, sums.values + place + column);
      for (int k = 0; k < product.k; ++k) terms[k].b += STRIP;
    }
    for (int n = 0; n < product.n; ++n)
      sums.undefined[place + n] |= row_undefined || columns_undefined[n / STRIP] >> n % STRIP * 8 & 1;
  }
  scatter(product.d, sums, lanes);
}

// Tiles of eight rows of eight 16-bit elements.

struct Move {
  uint16_t tiles, from_rows, to_rows, transposes;
};

struct Spot {
  int lane, slot, shift;
};

// A lane holds either a whole row, in its first four slots, or a pair from each tile.
Spot spot_of(bool in_rows, int tile, int row, int column) {
  return in_rows ? Spot{8 * tile + row, column / 2, column % 2 * 16}
                 : Spot{4 * row + column / 2, tile, column % 2 * 16};
}

void move(const Move& move, Lane* const lanes[32]) {
  uint64_t values[32][4] = {}, undefined[32][4] = {};
  for (int tile = 0; tile < move.tiles; ++tile) {
    for (int place = 0; place < 64; ++place) {
      int row = place / 8, column = place % 8;
      Spot from = spot_of(move.from_rows, tile, row, column);
      Spot to = move.transposes ? spot_of(move.to_rows, tile, column, row) : spot_of(move.to_rows, tile, row, column);
      values[to.lane][to.slot] |= (lanes[from.lane]->value[from.slot] >> from.shift & 0xFFFF) << to.shift;
      undefined[to.lane][to.slot] |= (lanes[from.lane]->undefined[from.slot] >> from.shift & 0xFFFF) << to.shift;
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    std::memcpy(lanes[lane]->value, values[lane], sizeof values[lane]);
    std::memcpy(lanes[lane]->undefined, undefined[lane], sizeof undefined[lane]);
  }
}

}  // namespace
}  // namespace matrices

extern "C" [[gnu::visibility("default")]] void gpuemu_multiply(const void* constants, Lane* const lanes[32]) {
  matrices::Product product;
  std::memcpy(&product, constants, sizeof product);
  matrices::multiply(product, lanes);
}

extern "C" [[gnu::visibility("default")]] void gpuemu_move_tiles(const void* constants, Lane* const lanes[32]) {
  matrices::Move move;
  std::memcpy(&move, constants, sizeof move);
  matrices::move(move, lanes);
}
