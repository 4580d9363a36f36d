// cp.async.bulk.tensor: boxes of a tensor to and from shared memory, where they lie densely, and swizzled.
#include "arrays.h"
#include "bulk.h"

namespace {
constexpr u32 MAX_RANK = 5, BOX_ALIGNMENT = 128, MAP_ALIGNMENT = 64;
constexpr uint16_t NAN_FILL = 0x7FF7;  // repeated, it is a NaN in every format

// As tensor_maps.py writes it.
struct TensorMap {
  u64 address, unused, strides[MAX_RANK - 1];
  u32 last_indices[MAX_RANK], box[MAX_RANK], steps[MAX_RANK];
  u32 last_axis, element, interleave, swizzle, fill;
};

struct Corner {
  u32 rank;
  int32_t indices[MAX_RANK];
};

void check_map(Thread* thread, Site* site, const TensorMap& map, u32 rank) {
  bool is_sound = map.last_axis < MAX_RANK && map.element < std::size(ELEMENT_BYTES) && map.swizzle < 4 && map.fill < 2;
  for (u32 axis = 0; is_sound && axis <= map.last_axis; ++axis)
    is_sound = map.box[axis] - 1 < 256 && map.steps[axis] - 1 < 8;
  u64 row = is_sound ? map.box[0] * ELEMENT_BYTES[map.element] : 0;
  if (!is_sound || row % CHUNK || (map.swizzle && row > CHUNK << map.swizzle))
    report_illegal(thread, site, Illegal::NO_TENSOR_MAP, 0);
  if (map.interleave) report_illegal(thread, site, Illegal::INTERLEAVED, 0);
  if (map.last_axis + 1 != rank) report_illegal(thread, site, Illegal::TENSOR_RANK, map.last_axis + 1);
  if (map.address % CHUNK) report_illegal(thread, site, Illegal::TENSOR_ADDRESS, map.address % CHUNK);
  for (u32 axis = 0; axis < rank; ++axis)
    if (map.last_indices[axis] > INT32_MAX) report_illegal(thread, site, Illegal::TENSOR_SIZE, map.last_indices[axis] + 1);
}

// Its site is the one before the copy's.
TensorMap read_map(Thread* thread, Site* site, u64 address, u32 rank) {
  TensorMap map;
  if (address % MAP_ALIGNMENT) report_misaligned(thread, site - 1, address, MAP_ALIGNMENT);
  for (u64 at = 0; at < sizeof map; at += CHUNK) {
    load_part(thread, site - 1, address + at, CHUNK, CHUNK);
    if (any_set(undefined_of(thread), CHUNK)) report(Status::UNDEFINED_ADDRESS, thread, site - 1);
    memcpy(reinterpret_cast<u8*>(&map) + at, value_of(thread), CHUNK);
  }
  check_map(thread, site, map, rank);
  return map;
}

// Calls `visit(shared, global, bytes)` for each chunk, of which the first `bytes` are inside the tensor.
template <class Visit>
void for_each_chunk(Thread* thread, Site* site, const TensorMap& map, const Corner& corner, u64 shared, Visit visit) {
  int64_t width = ELEMENT_BYTES[map.element], first = corner.indices[0] * width, row = map.box[0] * width;
  int64_t end = (map.last_indices[0] + int64_t{1}) * width;
  if (shared % BOX_ALIGNMENT) report_misaligned(thread, site, SHARED_WINDOW + shared, BOX_ALIGNMENT);
  if (first % int64_t{CHUNK}) report_illegal(thread, site, Illegal::INNER_OFFSET, first);
  u64 span = CHUNK << map.swizzle;
  u32 moved[MAX_RANK + 1] = {};
  machine.anchor = map.address;
  site[1].region = 0;
  for (; !moved[corner.rank]; shared += map.swizzle ? span : row) {
    u64 line = map.address, odd_stride = 0;
    bool is_inside = true;
    for (u32 axis = 1; axis < corner.rank; ++axis) {
      int64_t index = int64_t{corner.indices[axis]} + moved[axis];
      is_inside &= index >= 0 && index <= map.last_indices[axis];
      line += index * map.strides[axis - 1];
      if (index && map.strides[axis - 1] % CHUNK) odd_stride = map.strides[axis - 1];
    }
    if (is_inside && odd_stride) report_illegal(thread, site, Illegal::TENSOR_STRIDE, odd_stride);
    for (int64_t at = 0; at < row; at += CHUNK) {
      u64 bytes = is_inside && first + at >= 0 ? std::clamp<int64_t>(end - first - at, 0, CHUNK) : 0;
      visit((shared + at) ^ (((shared + at) >> 7) * CHUNK & (span - 1)), line + first + at, bytes);
    }
    u32 axis = 1;
    for (; axis < corner.rank && (moved[axis] += map.steps[axis]) >= map.box[axis]; ++axis) moved[axis] = 0;
    moved[corner.rank] = axis == corner.rank;
  }
  machine.anchor = 0;
}

void round_to_tf32(u32* words, u64 count) {
  for (u32* word = words; word < words + count; ++word)
    *word = (*word & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFE000 : (*word + 0xFFF + (*word >> 13 & 1)) & ~0x1FFFu;
}
}  // namespace

EXPORT void gpuemu_tensor_load(Thread* thread, Site* site, u64 map_address, const Corner* corner, u64 target,
                               u64 mbarrier, u64 mask) {
  TensorMap map = read_map(thread, site, map_address, corner->rank);
  BulkLoad load(thread, site, target, mbarrier, mask);
  u64 fill = map.fill * NAN_FILL * 0x0001000100010001;
  bool rounds = map.element == Element::TF32 || map.element == Element::TF32_FTZ;
  for_each_chunk(thread, site, map, *corner, load.start, [&](u64 shared, u64 global, u64 bytes) {
    thread->value = thread->value_high = fill;
    thread->undefined = thread->undefined_high = 0;
    if (is_traced()) trace_fetch(thread, global, CHUNK, bytes);
    if (bytes) load_part(thread, site + 1, global, bytes, CHUNK);
    if (rounds) round_to_tf32(reinterpret_cast<u32*>(value_of(thread)), bytes / 4);
    load.put(shared);
  });
  load.finish();
}

// The hardware stores whole chunks, even where a row of the tensor ends inside one.
EXPORT void gpuemu_tensor_store(Thread* thread, Site* site, u64 map_address, const Corner* corner, u64 source,
                                u64 update) {
  TensorMap map = read_map(thread, site, map_address, corner->rank);
  for (u32 axis = 0; axis < corner->rank; ++axis)
    if (corner->indices[axis] < 0) report_illegal(thread, site, Illegal::NEGATIVE_STORE, corner->indices[axis]);
  begin_bulk_store(thread, site);
  for_each_chunk(thread, site, map, *corner, source, [&](u64 shared, u64 global, u64 bytes) {
    if (bytes) bulk_store_chunk(thread, site, shared, global, bytes, update, map.element);
  });
}
