// The arithmetic of wgmma: 64 rows of A by N columns of B, each with 32 bytes along K.
// A sparse A leaves out half of its elements, so B then has twice as many.
#pragma once
#include "machine.h"
#include "sums.h"

namespace matrices {

constexpr u32 ROWS = 64, WIDEST = 256, DEPTH_BYTES = 32, SPARSE_DEPTH_BYTES = 64;

// matrices/warpgroups.py describes each instruction.
struct WarpgroupProduct {
  Format d, a, b;
  uint16_t n, width;  // of an element of A or B, in bytes
  uint16_t a_in_registers, transposes_a, transposes_b, negates, saturates, is_sparse, selector;
};

// A by rows or B by columns, here called lines. Element `k` of a line is at `k * lines + line`.
struct Operand {
  u32 lines, depth_bytes;
  alignas(32) int32_t bits[SPARSE_DEPTH_BYTES * WIDEST], exponents[SPARSE_DEPTH_BYTES * WIDEST];
  alignas(32) float values[SPARSE_DEPTH_BYTES * WIDEST];
  bool undefined[WIDEST], has_undefined;

  void begin(u32 count, u32 bytes) { lines = count, depth_bytes = bytes, has_undefined = false, memset(undefined, 0, count); }
  void spoil(u32 line) { undefined[line] = has_undefined = true; }

  // `count` elements that lie together in memory, `step` apart from `at` on.
  template <class Element>
  void put(const u8* data, u32 count, u32 at, u32 step) {
    for (u32 index = 0; index < count; ++index) bits[at + index * step] = reinterpret_cast<const Element*>(data)[index];
  }
  void put_along_k(const u8* data, u32 bytes, u32 width, u32 line, u32 first_byte) {
    if (width == 2) put<uint16_t>(data, bytes / 2, first_byte / 2 * lines + line, lines);
    else if (width == 4) put<u32>(data, bytes / 4, first_byte / 4 * lines + line, lines);
    else put<u8>(data, bytes, first_byte * lines + line, lines);
  }
};

FOR_WIDE_PROCESSORS_TOO static void decode(Operand& operand, Format format, u32 count, bool negates) {
  bool is_integer = format == SIGNED || format == UNSIGNED;
  const Fields fields = FIELDS[is_integer ? F16 : format];
  const int32_t size_bits = fields.exponent + fields.mantissa, bias = 1 - fields.least();
  const int32_t infinity = ((1 << fields.exponent) - 1) << fields.mantissa;
  const int32_t first_special = format == E4M3 ? (1 << size_bits) - 1 : infinity;
  const float scale = power_of_two(127 - bias);
  for (u32 at = 0; at < count; at += STRIP) {
    Integers bits = *reinterpret_cast<Integers*>(operand.bits + at);
    Floats& values = *reinterpret_cast<Floats*>(operand.values + at);
    if (is_integer) {
      values = __builtin_convertvector(format == SIGNED ? (bits ^ 0x80) - 0x80 : bits, Floats);
      continue;
    }
    bits >>= fields.unused;
    Integers size = bits & ((1 << size_bits) - 1), sign = (bits >> size_bits ^ int32_t{negates}) << 31;
    Integers wide = size << (23 - fields.mantissa), is_special = size >= first_special;
    Integers exponent = size >> fields.mantissa;
    values = Floats((is_special ? wide | 0x7F800000 : Integers(Floats(wide) * scale)) | sign);
    exponent = (exponent > 1 ? exponent : 1) - bias;
    exponent = size == 0 ? int32_t{OF_ZERO} : exponent;
    *reinterpret_cast<Integers*>(operand.exponents + at) = is_special ? NOT_FINITE : exponent;
  }
}

// Floats hold these sums exactly.
FOR_WIDE_PROCESSORS_TOO static void add_bytes(const Factors* terms, int columns, bool saturates, int32_t* sums) {
  for (int column = 0; column < columns; column += STRIP) {
    Floats total = {};
    for (const Factors* term = terms; term < terms + DEPTH_BYTES; ++term)
      total += *reinterpret_cast<const Floats*>(term->b + column) * term->a;
    for (int at = 0; at < STRIP; ++at) {
      int64_t sum = int64_t{sums[column + at]} + int32_t(total[at]);
      sums[column + at] = saturates ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum;
    }
  }
}

// The element of B's columns that the `k`th of a row of A multiplies. `metadata` is that of the row's four threads.
inline u32 sparse_partner(const WarpgroupProduct& product, const u32* metadata, u32 row, u32 k) {
  u32 lower = row / 8 % 2, field = product.width == 4 ? 2 * k : k;
  u32 position = product.width == 1 ? metadata[lower + field / 16 * 2] >> field % 16 * 2
                                    : metadata[2 * product.selector + field / 8] >> (field % 8 + 8 * lower) * 2;
  return product.width == 4 ? 2 * k + position % 4 / 2 : k / 2 * 4 + position % 4;
}

// Four threads share a row. Each has two columns of every eight, in turn with those of the row eight further down.
// `registers` are theirs, and their undefined bits follow.
template <class Element>
void add_row(const WarpgroupProduct& product, const Operand& a, const Operand& b, u32 row, u8* const* registers,
             const u32* metadata, bool adds) {
  constexpr u32 PAIR = 2 * sizeof(Element);
  u32 n = product.n, depth = DEPTH_BYTES / product.width, first = row / 8 % 2 * PAIR, marks = n / 4 * PAIR;
  auto for_each_pair = [&](auto visit) {
    for (u32 holder = 0; holder < 4; ++holder) {
      u8* pair = registers[holder] + first;
      for (u32 column = 2 * holder; column < n; column += 8, pair += 2 * PAIR) visit(pair, column);
    }
  };
  Element sums[WIDEST];
  if (adds) for_each_pair([&](u8* pair, u32 column) { memcpy(sums + column, pair, PAIR); });
  else memset(sums, 0, n * sizeof(Element));
  Factors terms[DEPTH_BYTES];
  for (u32 k = 0; k < depth; ++k) {
    u32 from_b = (product.is_sparse ? sparse_partner(product, metadata, row, k) : k) * n;
    terms[k] = {a.values[k * ROWS + row], a.exponents[k * ROWS + row], b.values + from_b, b.exponents + from_b};
  }
  int kept = product.width == 1 ? 13 : 25;
  if (product.d == SIGNED) {
    add_bytes(terms, n, product.saturates, reinterpret_cast<int32_t*>(sums));
  } else if (product.d == F32) {
    add_aligned(terms, depth, n, {kept, false}, reinterpret_cast<float*>(sums));
    for (u32 column = 0; column < n; column += STRIP) {
      Integers& bits = *reinterpret_cast<Integers*>(sums + column);
      bits = (bits & INT32_MAX) > 0x7F800000 ? INT32_MAX : bits;
    }
  } else {
    float wide[WIDEST];
    for (u32 column = 0; column < n; ++column) wide[column] = decode_float<F16>(sums[column]);
    add_aligned(terms, depth, n, {kept, true}, wide);
    for (u32 column = 0; column < n; ++column) sums[column] = encode(F16, wide[column]);
  }
  for_each_pair([&](u8* pair, u32 column) { memcpy(pair, sums + column, PAIR); });
  if (!adds) for_each_pair([&](u8* pair, u32) { memset(pair + marks, 0, PAIR); });
  if (LIKELY(!a.undefined[row] && !b.has_undefined)) return;
  for_each_pair([&](u8* pair, u32 column) {
    for (u32 at = 0; at < 2; ++at)
      if (a.undefined[row] || b.undefined[column + at]) reinterpret_cast<Element*>(pair + marks)[at] = ~Element{0};
  });
}

}  // namespace matrices
