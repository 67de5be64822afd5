"""A pipe reads its file in blocks and keeps some states in memory. Neither may show in its results."""

import io
import json
import random
import tracemalloc

import pytest

from dostavka import Service
from dostavka.processors import Pipe, Tumbling
from dostavka.store import scratch
from tests.processors.support import lines, reading, readings, spans, watching


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, as a slow writer's pipe does."""

    def __init__(self, content, most):
        super().__init__(content)
        self.most = most

    def read1(self, size):
        return super().read1(min(size, self.most))


class Endless(io.RawIOBase):
    def readable(self):
        return True

    def readinto(self, buffer):
        buffer[:] = b"x" * len(buffer)
        return len(buffer)


@pytest.mark.parametrize("most", [1, 7, 400, 1000, 100_000])
@pytest.mark.parametrize("ending", [b"", b"\n", b"\n" + b"x" * 3000])
def test_lines_are_the_same_wherever_a_read_ends(most, ending):
    a, b, c = (lines([reading(key, 0)]).strip() for key in "aźc")
    content = b"\xef\xbb\xbf" + a + b"\r\n\n" + b"x" * 5000 + b"\n" + b + b"\n{\n" + c + ending
    service = Service("s", database="sqlite://", max_size=1024)
    pipe = Pipe(readings().map(lambda event: event.key).to().attach(service), Trickle(content, most))

    found = [(one.line, json.loads(one.data) if one.kind == "result" else one.data[:10]) for one in pipe]

    too_long, no_json = "it is over", "it is not "
    last = [(7, too_long)] if ending.endswith(b"x") else []
    assert found == [(1, "a"), (3, too_long), (4, "ź"), (5, no_json), (6, "c"), *last]
    assert (pipe.lines, pipe.bytes, pipe.handled) == (6 + len(last), len(content), 3)


def test_a_line_is_refused_before_its_end_comes():
    first = next(iter(Pipe(readings().to(), io.BufferedReader(Endless()))))
    assert (first.kind, first.line) == ("error", 1)
    assert "bytes long" in first.data


def test_a_file_with_no_buffer_is_read(tmp_path):
    (path := tmp_path / "day.jsonl").write_bytes(lines([reading("a", 0), reading("b", 1)]))
    with open(path, "rb", buffering=0) as file:
        assert [one.data for one in Pipe(readings().map(lambda e: e.key).to(), file)] == ['"a"\n', '"b"\n']


@pytest.mark.parametrize("stream", [watching(), spans(readings().window(Tumbling(500)).count())])
def test_results_and_their_order_do_not_depend_on_what_has_spilled(monkeypatch, stream):
    chance = random.Random(0)
    # Many keys share each time, so the order of those that are due together counts too.
    events = [
        reading(f"k{chance.randrange(30)}", n // 100 * 200, chance.choice(["open", "close"]))
        for n in range(400)
    ]
    content = lines(events) * 2 + lines([reading("last", 10_000)])  # every id comes twice

    def outputs(recent_bytes):
        monkeypatch.setattr(scratch, "RECENT_BYTES", recent_bytes)
        return list(Pipe(stream.to(), io.BytesIO(content)))

    in_memory = outputs(1 << 30)
    assert sum(one.line is None for one in in_memory) > 5
    assert outputs(0) == in_memory
    assert outputs(5000) == in_memory


def test_a_corrected_copy_of_a_failed_message_is_handled_once():
    bad = lines([reading("a", 0, "none")])
    good = bad.replace(b"none", b"7")
    pipe = Pipe(readings().map(lambda event: int(event.what)).to(), io.BytesIO(bad + good + good))
    assert [(one.kind, one.line) for one in pipe] == [("error", 1), ("result", 2)]


def test_memory_does_not_grow_with_keys_or_ids(monkeypatch):
    monkeypatch.setattr(scratch, "RECENT_BYTES", 20_000)
    content = lines(reading(f"k{n}", 0, "open") for n in range(2000))
    pipe, used = Pipe(watching().to(), io.BytesIO(content)), []
    pipe.on_block = lambda: used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.start()
    try:
        list(pipe)
    finally:
        tracemalloc.stop()
    assert pipe.unfired == 2000
    assert used[-2] - used[2] < 100_000  # the 1,500 keys in between would take 600,000
