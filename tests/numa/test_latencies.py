import base64
import csv
import io
import json
import struct
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuemu_core.base.errors import UsageError
from gpuemu_numa import hdr, latencies
from gpuemu_numa.latencies import read_counts, read_latencies, summarise

DATA = Path(__file__).with_name("data")
CLEAN = {1.5: 2, 20.25: 1, 1300.0: 1}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("latencies") / "file"

    def call(content, unit="ms", column=None):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_counts(path, unit, column)

    return call


@pytest.mark.parametrize(
    "content",
    [
        "1.5\n20.25\n1300\n1.5\n",
        "latency\r\n1.5\r\n\r\n20.25\r\n1300\r\n1.5",
        "\ufeff1.5\r20.25\r1.3e3\r1.5\r",
        "latency_ms\n1.5\n20.25\n1300\n1.5\n".encode("utf-8-sig"),
        "# run 7\n\n  1.5 \n\t20.25\n# later\n1300\n+1.5\n\n\n",
        "Load test 2024, 8 clients\n\nLatency (ms)\n1.5\n20.25\n1300\n1.5\n",
        '"ms"\n"1.5"\n"20.25"\n"1,300"\n"1.5"\n',
        "latency\n1,5\n20,25\n1300\n1,5\n",
        "latency\n1300\n1,5\n20,25\n1,5\n",
        "1500us\n20.25 ms\n1.3 s\n1500 µs\n",
        "id,latency_ms,status\n1,1.5,200\n2,20.25,200\n,,\n3,1300,500\n4,1.5,200\nTotal,1323.25,\n",
        "sep=;\nid;Latency\n1;1,5\n2;20,25\n3;1.300,0\n4;1,5\n",
        "Report;2024;\nid;latency;code\n;ms;\n1;1.5;200\n2;20.25;200\n3;1 300;200\n4;1.5;200\n",
        "id\tresponse-time\n1\t1.5\n2\t20.25\nid\tresponse-time\n3\t1300\n4\t1.5\n",
        "# start  latency\n0.1   1.5\n0.2  20.25\n0.3 1300\n0.4   1.5\n",
        "\x1b[32m1.5\x1b[0m\n20.25\n1300\n1.5\n",
        "id,latency,code\n,ms,-\n1,1.5,200\n2,20.25,200\n3,1300,200\n4,1.5,200\n",
        "1.5,\n20.25,\n1300,\n1.5,\n",
        'id,"latency\n(ms)",code\n1,1.5,200\n2,20.25,200\n3,1300,200\n4,1.5,200\n',
        '#,"Request\r\n\r\n# 2",latency\r\n1,a,1.5\r\n2,b,20.25\r\n3,c,1300\r\n4,d,1.5\r\n',
        '"latency\n(ms)"\n1.5\n20.25\n1300\n1.5\n',
        '"Run 7,\n8,9"\nid;latency\n1;1.5\n2;20.25\n3;1300\n4;1.5\n',
        'reply,latency\n"```py\n7,8\n```",1.5\n"a\n# b\n",20.25\n"\n// c",1300\n5" disk,1.5\n',
        '# a, "b\nid,latency\n1,1.5\n2,20.25\n3,1300\n4,1.5\n',
        "prompt,latency\na\uff0cb,1.5\n\uff02c,20.25\nd,1300\ne,\uff11.5\n",
        "id\uff0clatency\n1\uff0c1.5\n2\uff0c20.25\n3\uff0c1300\n4\uff0c1.5\n",
        'id,note,latency\n1,a,1.5\n2,"b,20.25\n# 9,left out,7\n3,c,1300\n4,d,1.5\n',
        '"Run 7\nid,latency\n1,"1.5"\n2,"20.25"\n3,1300\n4,1.5\n',
        "latency\ttags\n" + "".join(f'{n}\t["a",1,"b"]\n' for n in (1.5, 20.25, 1300, 1.5)),
        "id\u3000latency\n1\xa01.5\n2\xa020.25\n3\xa01300\n4\xa01.5\n\f\n",
        "[1.5, 20.25,\n 1300, 1.5]",
        '{"count": 4, "latencies": [1.5, 20.25, 1300, 1.5]}',
        "\n".join(json.dumps({"code": 200, "latency": value}) for value in (1.5, 20.25, 1300, 1.5)),
        json.dumps({"requests": [{"id": 1, "latencyMs": value} for value in (1.5, 20.25, 1300, 1.5)]}),
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(read, content):
    assert read(content) == CLEAN


def test_a_header_states_the_unit_and_an_option_picks_the_column(read):
    table = "ttft_s,total_us\n0.5,2000\n"
    assert read(table, None, "ttft_s") == {500.0: 1}
    assert read(table, None, "2") == read(table, None, "Total (us)") == {2.0: 1}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("\r\n \n", {}, "is empty"),
        ("latency_ms\n", {}, "no latencies"),
        ("[]", {}, "no latencies"),
        (b"\x89PNG\xff\x00", {}, "not UTF-8"),
        ("1\n2\n", {"unit": None}, "pass --unit"),
        ("1\n2\n", {"unit": "mss"}, "did you mean 'ms'"),
        ("latency_us\n1\n", {}, "says us, but --unit says ms"),
        ("1\ntimeout\n2\n", {}, "line 2: 'timeout' is not a latency"),
        ("timeout\n1\n", {}, "line 1: 'timeout'"),
        ("latency_ms\nabout 3\n1\n", {}, "line 2: 'about 3'"),
        ("1\n#DIV/0!\n1\n", {}, "line 2: '#DIV/0!'"),
        ("nan\n1\n", {}, "line 1: 'nan'"),
        ("1\n-2\n", {}, "line 2: '-2'"),
        ("1\n1e999\n", {}, "line 2"),
        ("id,latency\n1,2\n2,\n3,4\n", {}, "line 3: the latency is missing"),
        ("id,latency\n1,\n2,3\n", {}, "line 2: the latency is missing"),
        ("id,latency\n1,2\n2,3\n3\n", {}, "line 4 has 1 columns"),
        ("latency\n1,234\n2,345\n", {}, "decimals or thousands"),
        ("1,5\n2,5\n", {}, "no header"),
        ("a,b\n1,2\n", {}, "pass --column"),
        ("latency,latency\n1,2\n", {"column": "latency"}, "2 columns are called"),
        ("id,latency\n1,2\n", {"column": "latncy"}, "did you mean 'latency'"),
        ("id,latency\n1,2\n", {"column": "3"}, "no column 3"),
        ('latency\tnote\n1\t"a\n2\tb\n3\tc"\n4\td\n', {}, "quote on line 2 joins lines"),
        ("note,latency\n# a,1\nb,2\n", {}, "line 2 could be a comment or a row"),
        ("note,latency\na,1\n// b,2\nc,3\n", {}, "line 3 could be a comment or a row"),
        ('id,latency\n1,2\n2,3\n3,"4.', {}, "line 4"),
        ('note,latency\n"a\nb",1\n"c\nd",oops\ne,2\n', {}, "line 4: 'oops'"),
        ("[1.5, 2.5", {}, "not valid JSON"),
        ("[1.5, null]", {}, "item 2"),
        ("Value Percentile TotalCount\n1 0.5 3\n", {}, "table of percentiles"),
    ],
)
def test_bad_files_are_refused_with_the_cause(read, content, options, message):
    with pytest.raises(UsageError, match=message):
        read(content, **options)


PIECES = [
    "\n",
    "\n\n",
    "# a",
    "```",
    "// b",
    '"',
    ",",
    ";",
    "\t",
    " ",
    "7",
    "x",
    "| 1 | 2 |\n" * 9,
    "1;2\n" * 9,
]
CELLS = st.lists(st.sampled_from(PIECES), max_size=6).map(lambda pieces: "x" + "".join(pieces))


@given(
    st.lists(st.tuples(CELLS, st.floats(0, 1e6), CELLS), min_size=1, max_size=8),
    st.tuples(CELLS, st.sampled_from(["latency_ms", "latency\n(ms)", "\nLatency\n\nms\n"]), CELLS),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(read, rows, header, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    assert read(text.getvalue(), None) == Counter(latency for _, latency, _ in rows)


def test_a_cell_may_be_longer_than_the_csv_module_expects(read):
    assert read(f'prompt,latency\n"{"a word, " * 20_000}",1.5\n') == {1.5: 1}


def test_unreadable_and_oversized_files_are_refused(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(latencies.MAX_BYTES + 1)
    for name, message in {"absent": "No such file", ".": "Is a directory", "large": "64 MiB"}.items():
        with pytest.raises(UsageError, match=message):
            read_counts(tmp_path / name, "ms")


@given(
    st.lists(st.floats(0, 1e9), min_size=1, max_size=30),
    st.sampled_from(["{}", "latency\n{}", "\n\nlatency_ms\n\n{}\n\n"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_samples_survive_headers_and_line_endings(read, values, frame, ending):
    assert read(frame.format("\n".join(map(repr, values))).replace("\n", ending)) == Counter(values)


@given(st.lists(st.sampled_from([*'019.,;\t\n\n "#-e[]{}:\0', "ms", "latency", "nan", '"a"'])).map("".join))
def test_any_text_is_read_or_refused(read, text):
    try:
        counts = read(text)
    except UsageError:
        return
    assert counts and all(0 <= value < float("inf") for value in counts)


@given(st.integers(0, 99), st.integers(5000, 7000))
def test_percentiles_agree_with_numpy(seed, count):
    values = np.random.default_rng(seed).integers(1, 100_000, count)
    found = summarise(Counter(values.tolist())).percentiles
    for name, share in {"p50": 0.5, "p99": 0.99, "p99.9": 0.999}.items():
        assert found[name].ms == np.quantile(values, share - 1e-12, method="inverted_cdf")


# The logs were written by HdrHistogram 2.2.2 for Java from synthetic samples; these are its own percentiles.
# For doubles it stops one step of its inner integers, here 1/256 ms, short of the bucket's end.
@pytest.mark.parametrize(
    ("name", "unit", "expected"),
    [
        ("integer", "ns", [5.013503, 12.910591, 17.170431]),
        ("double", "ms", [ms + 1 / 256 for ms in (5.02734375, 12.80859375, 17.74609375)]),
    ],
)
def test_hdr_logs_give_what_the_java_library_gives(name, unit, expected):
    found = read_latencies(DATA / f"{name}.hlog", unit)
    assert found.samples == 12000
    assert [each.ms for each in found.percentiles.values()] == pytest.approx(expected, rel=1e-9)


def test_hdr_tags_line_endings_and_damage(read):
    text = (DATA / "integer.hlog").read_text()
    assert read("\ufeff" + text.replace("\n", "\r\n\r\n")) == read(text)
    tagged = text.replace("\n0.000", "\nTag=reads,0.000")
    assert read(tagged, column="reads").total() == 4000
    for content, message in {
        tagged: "several tags",
        text[:-40]: "line 7",
        text[:230]: "no latencies",
    }.items():
        with pytest.raises(UsageError, match=message):
            read(content)
    with pytest.raises(UsageError, match="pass --unit"):
        read(text, None)


def encoded(payload, digits=2):
    packed = zlib.compress(struct.pack(">IIiiqqd", 0x1C849313, len(payload), 0, digits, 1, 999, 1) + payload)
    return "0,1,0," + base64.b64encode(struct.pack(">II", 0x1C849314, len(packed)) + packed).decode()


@given(st.binary(max_size=40), st.integers(-1, 6))
def test_any_hdr_payload_is_read_or_refused(payload, digits):
    try:
        counts = hdr.read_log(encoded(payload, digits), None)
    except UsageError:
        return
    assert all(value >= 0 and count > 0 for value, count in counts.items())


def test_an_hdr_log_cannot_inflate_without_bound(read, monkeypatch):
    monkeypatch.setattr(hdr, "_MAX_INFLATED", 1 << 20)
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        read(encoded(bytes(2 << 20)))
