"""HdrHistogram interval logs in the V2 encoding.

Decoded here because the Python binding reads no DoubleHistogram and puts no bound on what it inflates.
"""

from __future__ import annotations

import base64
import math
import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterator

from gpuemu_core.sdk.basics import UsageError, unknown

_COMPRESSED, _ENCODED, _DOUBLE = 0x1C849304, 0x1C849303, 0x0C72124F
_WORD_SIZE_BITS = 0xF0
# Cookie, payload length, index offset, significant digits, lowest value, highest value, value of one step.
_HEADER = struct.Struct(">IIiiqqd")
_MAX_INFLATED = 64 << 20  # for the whole log, which is about 30 million filled buckets
# Base64 of the cookies above, alone on a line or as its last cell.
_BLOB = re.compile(r'(?:^|,)[ "]*(?:HIST|DHIS)[A-Za-z0-9+/]{12}', re.MULTILINE)


def is_log(text: str) -> bool:
    head = text[: 1 << 16]
    return bool(_BLOB.search(head)) or "Interval_Compressed_Histogram" in head


def read_log(text: str, tag: str | None) -> Counter[float]:
    """The sum of the log's intervals. Different tags measure different things and are never added."""
    blobs: dict[str, list[tuple[int, str]]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if line and not line.startswith("#") and "Interval_Compressed_Histogram" not in line:
            cells = [cell.strip(' "') for cell in line.split(",")]
            name = cells[0][4:] if cells[0].startswith("Tag=") else "untagged"
            blobs.setdefault(name, []).append((number, cells[-1]))
    if tag is None and len(blobs) > 1:
        raise UsageError(f"the log holds several tags; pass --column with one of {', '.join(sorted(blobs))}")
    if tag is not None and tag not in blobs:
        raise unknown("tag", tag, blobs)
    counts: Counter[float] = Counter()
    room = _MAX_INFLATED
    for number, blob in blobs[tag] if tag is not None else next(iter(blobs.values()), []):
        try:
            payload = _inflate(base64.b64decode(blob, validate=True), room)
            room -= len(payload)
            for value, count in _buckets(payload):
                counts[value] += count
        except (ValueError, struct.error, zlib.error) as error:
            raise UsageError(f"line {number} is not a readable V2 HdrHistogram: {error}") from None
    return counts


def _inflate(raw: bytes, room: int) -> bytes:
    if struct.unpack_from(">I", raw)[0] == _DOUBLE:
        raw = raw[16:]  # its digits and range, before an ordinary histogram
    if struct.unpack_from(">I", raw)[0] & ~_WORD_SIZE_BITS != _COMPRESSED:
        raise ValueError("it is in another encoding")
    inflater = zlib.decompressobj()
    payload = inflater.decompress(raw[8:], room + 1)
    if len(payload) > room:
        raise ValueError(f"the log inflates past the limit of {_MAX_INFLATED >> 20} MiB")
    if not inflater.eof:
        raise ValueError("it is cut short")
    return payload


def _buckets(payload: bytes) -> Iterator[tuple[float, int]]:
    cookie, length, _, digits, lowest, _, step = _HEADER.unpack_from(payload)
    if cookie & ~_WORD_SIZE_BITS != _ENCODED or length > len(payload) - _HEADER.size:
        raise ValueError("its header is damaged")
    if not (0 <= digits <= 5 and lowest >= 1 and 0 <= step < 1e100):
        raise ValueError("its settings are out of range")
    half_bits = max(math.ceil(math.log2(2 * 10**digits)), 1) - 1
    index = 0
    for count in _integers(payload[_HEADER.size : _HEADER.size + length]):
        if count > 0:
            doublings = max((index >> half_bits) - 1, 0)
            if doublings > 63:
                raise ValueError("a value is out of range")
            position = index - (doublings << half_bits)
            # The highest value in the bucket, which is what HdrHistogram reports for a percentile.
            end = (position + 1) << (doublings + lowest.bit_length() - 1)
            # Doubles take the bucket's end, which is the same whatever scale each interval chose.
            yield (end - 1 if step in (0, 1) else end * step), count
        index += max(1, -count)  # a negative count is a run of empty buckets


def _integers(data: bytes) -> Iterator[int]:
    """ZigZag LEB128, in which a ninth byte carries all eight of its bits."""
    value = shift = 0
    for byte in data:
        if byte & 0x80 and shift < 56:
            value |= (byte & 0x7F) << shift
            shift += 7
        else:
            value |= byte << shift
            yield (value >> 1) ^ -(value & 1)
            value = shift = 0
    if shift:
        raise ValueError("it is cut short")
