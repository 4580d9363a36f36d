"""Columns of operands, as bits: every pair of edge values, then values that crowd around ties and limits."""

import itertools

import numpy as np

EDGES = 32
_FLOATS = {"f16": (16, 10), "bf16": (16, 7), "f32": (32, 23), "f64": (64, 52)}  # bits, and the mantissa's
_NUMPY = {"f16": np.float16, "f32": np.float32, "f64": np.float64}
# Where some format or integer type begins, ends or loses its fraction.
_EXPONENTS = (-149, -133, -126, -24, -14, -9, -6, 0, 0, 0, 0, 0, 3, 7, 8, 15, 16, 23, 31, 32, 52, 63, 64, 127)


def _float_edges(kind):
    bits, mantissa = _FLOATS[kind]
    normal, sign = 1 << mantissa, 1 << bits - 1
    infinity = sign - normal
    one = infinity >> 1 & infinity
    sizes = [0, 1, normal - 1, normal, one - normal, one - 1, one, one + 1, one + normal // 2]
    sizes += [one + normal + normal // 4, one + mantissa * normal, infinity - 1, infinity]
    sizes += [
        infinity + 1,
        infinity + normal // 2 + 5,
        sign - 1,
    ]  # NaNs: signalling, quiet, and the GPU's own
    return [size | negative for size in sizes for negative in (0, sign)]


def _integer_edges(bits):
    half = bits // 2
    sizes = [1, 2, 3, 127, 128, 129, 255, 256, 1 << half - 1, (1 << half) - 1, 1 << half, (1 << half) + 1]
    sizes += [1 << bits * 3 // 4 - 1, 1 << bits - 2, (1 << bits - 1) - 1]
    return [0, 1 << bits - 1, *(size * sign % (1 << bits) for size in sizes for sign in (1, -1))]


def _ragged(seeded, count, bits):
    """Random leading bits, then zeros, give or take one; a quarter are random throughout."""
    cut = (seeded.integers(count, 0, bits) * (seeded.integers(count, 0, 4) > 0)).astype(np.uint64)
    nudge = seeded.choice(count, [0, 0, 1, -1]).astype(np.uint64)
    return (seeded.bits(count) >> cut << cut) + nudge & np.uint64((1 << bits) - 1)


def _random_floats(seeded, count, kind):
    bits, mantissa = _FLOATS[kind]
    bias = (1 << bits - mantissa - 2) - 1
    notable = [each for each in _EXPONENTS if abs(each) <= bias] + [-bias, -bias // 2, bias // 2, bias]
    near = np.clip(seeded.choice(count, notable) + seeded.integers(count, -2, 3) + bias, 0, 2 * bias)
    exponent = np.where(seeded.integers(count, 0, 5), near, seeded.integers(count, 0, 2 * bias + 1))
    head = (seeded.integers(count, 0, 2) * (2 * bias + 2) + exponent).astype(np.uint64)
    return head << np.uint64(mantissa) | _ragged(seeded, count, mantissa)


def _random_integers(seeded, count, bits):
    shift = (seeded.integers(count, 0, bits) * seeded.integers(count, 0, 2)).astype(np.uint64)
    sign = seeded.choice(count, [1, 1, -1]).astype(np.uint64)
    return (_ragged(seeded, count, bits) >> shift) * sign & np.uint64((1 << bits) - 1)


def _column(seeded, count, kind, position):
    """A kind is a float type, `i16` and so on, `count` for numbers of bits, or a pair or four of those."""
    if "x" in kind:
        element, lanes = kind.split("x")
        width = 32 // int(lanes)
        parts = [_column(seeded, count, element, position) for _ in range(int(lanes))]
        return sum(np.roll(part, 37 * lane) << np.uint64(width * lane) for lane, part in enumerate(parts))
    if kind == "count":
        edges = [*range(10), 15, 16, 17, 23, 24, 30, 31, 32, 33, 47, 63, 64, 65, 127, 128, 255, 256, 257, 288]
        edges, values = [*edges, 1 << 16, 1 << 31, (1 << 32) - 1], seeded.integers(count, 0, 40, np.uint64)
    elif kind == "place":
        edges, values = range(32), seeded.integers(count, 0, 32, np.uint64)
    elif kind == "offset":
        edges, values = (
            [*range(16), *range((1 << 32) - 16, 1 << 32)],
            seeded.integers(count, -33, 34, np.uint64),
        )
    elif kind in _FLOATS:
        edges, values = _float_edges(kind), _random_floats(seeded, count, kind)
    else:
        edges, values = _integer_edges(int(kind[1:])), _random_integers(seeded, count, int(kind[1:]))
    rows = np.arange(EDGES**2 if count > EDGES**2 else EDGES)
    if position > 1 or (position and len(rows) == EDGES):
        picks = seeded.integers(len(rows), 0, EDGES)
    else:
        picks = rows // EDGES**position % EDGES
    values[rows] = np.array(edges, np.uint64)[picks]
    return values


def _relate(seeded, columns, kind):
    """The last rows get sums that cancel, and products and quotients on the edge of the subnormals."""
    dtype, share = _NUMPY[kind], len(columns[0]) // 16
    raw, tiny = np.dtype(f"u{np.dtype(dtype).itemsize}"), np.finfo(dtype).smallest_normal
    relations = [(1, lambda a, b: -a), (1, lambda a, b: tiny / a), (1, lambda a, b: a / tiny)]
    relations += [(2, lambda a, b: -a * b), (2, lambda a, b: tiny - a * b)] * (len(columns) > 2)
    for (target, relation), end in zip(relations, itertools.count(len(columns[0]), -share)):
        rows = slice(end - share, end)
        with np.errstate(all="ignore"):
            related = np.nan_to_num(
                relation(*(column[rows].astype(raw).view(dtype) for column in columns[:2]))
            )
        columns[target][rows] = related.view(raw) + seeded.choice(share, [0, 0, 1, -1]).astype(raw)


def operands(seeded, count, kinds):
    """An array of uint64, with a row for each kind. A kind may also be (float type, low, high)."""
    columns = [
        _column(seeded, count, kind, position) if isinstance(kind, str) else _within(seeded, count, *kind)
        for position, kind in enumerate(kinds)
    ]
    if len(kinds) > 1 and kinds[0] == kinds[1] and kinds[0] in _NUMPY:
        _relate(seeded, columns, kinds[0])
    if kinds[0] == "f64":
        _share_nans([column for column, kind in zip(columns, kinds, strict=True) if kind == "f64"])
    return np.stack(columns)


def _share_nans(columns):
    """Which of two NaNs float64 passes on depends on the order that ptxas puts them in, so a row has one."""
    for first, later in itertools.combinations(columns, 2):
        both = np.isnan(first.view(np.float64)) & np.isnan(later.view(np.float64))
        later[both] = first[both]


def _within(seeded, count, kind, low, high):
    """Evenly spread, after the zeros, a subnormal, the infinities and a NaN."""
    dtype = np.dtype(_NUMPY[kind])
    values = seeded.uniform(count, low, high, dtype).view(f"u{dtype.itemsize}").astype(np.uint64)
    values[:6] = [_float_edges(kind)[index] for index in (0, 1, 4, 24, 25, 28)]
    return values
