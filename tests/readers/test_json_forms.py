"""One trace, as tools, editors and killed processes leave it."""

import gzip
import json
import random
from functools import partial
from itertools import zip_longest

import pytest

from llmprof.analyzers.readers import limits
from llmprof.analyzers.readers import text as texts
from llmprof.analyzers.readers.kineto import stream
from llmprof.errors import UnreadableTrace
from tests.builder import BASE_NS
from tests.readers.support import content, decoding, names, read_one, write_json

DOCUMENT = decoding(rank=0, world_size=2).document()
EVENTS = DOCUMENT["traceEvents"]
TEXT = json.dumps(DOCUMENT)


@pytest.fixture(params=[texts.CHUNK_BYTES, 160], ids=["one chunk", "many chunks"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "text_chunks", partial(texts.text_chunks, size=request.param))

    def read(data):
        (tmp_path / "trace.json").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_one(tmp_path / "trace.json")

    return read


@pytest.fixture
def clean(tmp_path):
    return content(read_one(write_json(tmp_path / "clean.json", DOCUMENT)))


def with_events(events):
    return json.dumps(DOCUMENT | {"traceEvents": events})


def as_edges(event, named=True):
    begin = {key: value for key, value in event.items() if key != "dur"} | {"ph": "B"}
    end = {"ph": "E", "pid": event["pid"], "tid": event["tid"], "ts": event["ts"] + event["dur"]}
    return [begin, end | {"name": event["name"]} if named else end]


def shuffled(items):
    return random.Random(1).sample(items, len(items))


FORMS = {
    "gzip under a plain name": gzip.compress(TEXT.encode()),
    "gzip in two members": gzip.compress(TEXT[:999].encode()) + gzip.compress(TEXT[999:].encode()),
    "gzip with padding": gzip.compress(TEXT.encode()) + bytes(600),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "compact": json.dumps(DOCUMENT, separators=(",", ":")),
    "indented, sorted, CRLF": json.dumps(DOCUMENT, indent="\t", sort_keys=True).replace("\n", "\r\n"),
    "metadata last": json.dumps({"traceEvents": EVENTS, "devices": [{"id": 0}, {"id": 1}], **DOCUMENT}),
    "long metadata first": json.dumps({"notes": "x" * 20_000, **DOCUMENT}),
    "comma after the last event": TEXT[:-2] + ",]}",
    "whole numbers with a point": json.dumps(json.loads(TEXT, parse_int=float)),
    "out of order": with_events(shuffled(EVENTS)),
    "numbers in quotes": json.dumps(json.loads(TEXT, parse_int=str, parse_float=str)),
    "objects in args": with_events(
        [e | {"args": e["args"] | {"x": [{"a": 1}, {"b": "}, {"}]}} for e in EVENTS]
    ),
    "begin and end": with_events(shuffled([edge for event in EVENTS for edge in as_edges(event)])),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_does_not_change_the_trace(read, clean, form):
    trace = read(FORMS[form])
    assert content(trace) == clean
    assert (trace.process.rank, trace.process.truncation, trace.process.repairs) == (0, None, [])


@pytest.mark.parametrize("ending", ["]", "", ",\n"])
def test_a_bare_array_needs_no_closing_bracket(read, clean, ending):
    trace = read(json.dumps(EVENTS)[:-1] + ending)
    assert (content(trace, -BASE_NS), trace.process.truncation) == (clean, None)


def test_ends_without_names_close_the_latest_begin(read):
    span = {"cat": "user_annotation", "pid": 1, "tid": 1}
    outer, inner = (
        as_edges(span | {"name": n, "ts": ts, "dur": 9 - 2 * ts}, False) for n, ts in [("a", 1), ("b", 2)]
    )
    trace = read(with_events([outer[0], *inner, outer[1], outer[1], inner[0] | {"ts": 20}]))
    assert trace.ranges.duration.tolist() == [7000, 5000, 0]
    assert trace.process.repairs == [
        "Ended begin events that had no end: 1.",
        "Left out end events with no begin: 1.",
    ]


def test_a_cut_anywhere_keeps_every_whole_event(read):
    ends = [TEXT.index(json.dumps(event)) + len(json.dumps(event)) for event in EVENTS]
    for cut in [*range(ends[0], ends[2]), *range(ends[2], len(TEXT), 97), len(TEXT) - 2, len(TEXT) - 1]:
        trace = read(TEXT[:cut])
        assert len(trace.ops) + len(trace.calls) + len(trace.ranges) == sum(end <= cut for end in ends)
        assert f"byte {cut:,}" in trace.process.truncation


def test_a_cut_gzip_file_gives_all_that_was_written(read):
    trace = read(gzip.compress(TEXT.encode(), compresslevel=0)[: len(TEXT) // 2])
    assert len(trace.ops) == 4
    assert "gzip stream ends early" in trace.process.truncation


def test_a_cut_in_the_closing_metadata_keeps_what_is_whole(read, clean):
    trace = read(json.dumps({"traceEvents": EVENTS, **DOCUMENT, "traceName": "trace.json"})[:-6])
    assert (content(trace), trace.process.rank) == (clean, 0)
    assert "after the last event" in trace.process.truncation


def test_a_cut_before_the_first_event_is_unreadable(read):
    with pytest.raises(UnreadableTrace, match=r"trace\.json: no event is whole"):
        read(TEXT[: TEXT.index("cudaLaunchKernel")])


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (b'say "hi", twice', 'say "hi", twice'),
        (b'one " quote', 'one " quote'),
        (b'cfg {"a": "b"} set', 'cfg {"a": "b"} set'),
        (b"C:\\Users\\me", "C:\\Users\\me"),
        (b"ends in \\", "ends in \\"),
        (b"tab\there\x01", "tab\there\x01"),
        (b"caf\xe9", "caf\N{REPLACEMENT CHARACTER}"),
        (b"half \\ud800", "half \N{REPLACEMENT CHARACTER}"),
    ],
)
@pytest.mark.parametrize("where", [b"step 0", b"step 2"], ids=["in the middle", "last"])
def test_names_that_kineto_did_not_escape_are_mended(read, written, name, where):
    trace = read(TEXT.encode().replace(where, written))
    assert name in names(trace, trace.ranges)
    assert (len(trace.ops), len(trace.ranges), trace.process.truncation) == (9, 6, None)
    offset = TEXT.rindex("{", 0, TEXT.index(where.decode()))
    assert f"1, the first at byte {offset:,}" in trace.process.repairs[0]


@pytest.mark.parametrize("value", ["inf", "-nan", "NaN", "", "-1.-500"])
def test_values_that_are_no_json_numbers_are_mended(read, clean, value):
    assert content(read(TEXT.replace('"bytes": 64', f'"GB/s": {value}, "bytes": 64'))) == clean


def test_an_arg_of_the_wrong_type_does_not_cost_the_event(read):
    assert len(read(TEXT.replace('"bytes": 64', '"bytes": "many"')).ops) == 9


def test_damage_of_an_unknown_kind_is_named_by_its_offset(read):
    event = json.dumps(EVENTS[3])
    trace = read(TEXT.replace(event, event[:20] + "\0" * 30 + event[50:]))
    assert len(trace.ops) == 8
    assert f"first at byte {TEXT.index(event):,}" in trace.process.truncation


def test_a_chrome_trace_of_another_tool_is_refused(read):
    with pytest.raises(UnreadableTrace, match="no operator, kernel or Python event"):
        read(
            json.dumps([{"ph": "X", "cat": "blink", "name": "paint", "pid": 1, "tid": 1, "ts": 1, "dur": 1}])
        )


def test_deep_nesting_is_refused(read):
    with pytest.raises(UnreadableTrace, match="nests deeper than the limit"):
        read(TEXT.replace('"bytes": 64', f'"x": {"[" * 200_000}{"]" * 200_000}'))


@pytest.mark.parametrize(
    ("limit", "value", "said"),
    [
        ("MAX_EVENTS", 10, "limit of 10 events"),
        ("MAX_JSON_BYTES", 2000, "limit of 2,000 bytes of JSON"),
    ],
)
def test_a_file_past_a_limit_is_refused(read, monkeypatch, limit, value, said):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(UnreadableTrace, match=said):
        read(TEXT)


def test_an_endless_value_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUE_BYTES", 2**20)
    (tmp_path / "trace.json").write_text(TEXT.replace("step 1", "x" * 2**23))
    with pytest.raises(UnreadableTrace, match="longer than the limit of 1,048,576 bytes"):
        read_one(tmp_path / "trace.json")


def test_a_gzip_bomb_is_refused_early(tmp_path):
    (tmp_path / "trace.gz").write_bytes(
        gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * 2**22) * 2000
    )
    with pytest.raises(UnreadableTrace, match="400 times its size"):
        read_one(tmp_path / "trace.gz")


@pytest.mark.parametrize(
    "odd", [{}, {"ts": "1003.5"}, {"args": {"Python id": 1}}, {"cat": "Python_Function"}]
)
def test_a_run_of_python_frames_reads_as_frames_among_other_events_do(read, odd):
    frame = {"ph": "X", "cat": "python_function", "name": "a.py(1): f", "pid": EVENTS[0]["pid"], "tid": 1}
    frames = [frame | {"ts": 1000.5 + row, "dur": 0.25} for row in range(8)]
    mixed = content(
        read(with_events([event for pair in zip_longest(frames, EVENTS) for event in pair if event]))
    )
    frames[3] |= odd
    assert content(read(with_events(frames + EVENTS))) == mixed
