from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.text.detokenizer import Detokenizer
from jaxinfer.text.output_text import StopScanner

letters = st.text("abc", min_size=1, max_size=4)


def decode(pieces):
    return b"".join(pieces).decode(errors="replace")


@given(st.text("a é你🙂\ufffd", max_size=20), st.lists(st.integers(1, 5), min_size=80, max_size=80), st.integers(0, 3))
def test_characters_arrive_whole_however_tokens_cut_them(text, sizes, lost):
    data = text.encode()[: -lost or None]
    pieces = []
    for size in sizes:
        pieces = [*pieces, data[:size]]
        data = data[size:]
    detokenizer = Detokenizer(decode, [b"\xe4\xbd", b"\xa0"])
    assert "".join(map(detokenizer.push, pieces)) + detokenizer.flush() == decode(pieces)


@given(st.lists(letters, max_size=8), st.lists(letters, min_size=1, max_size=2))
def test_text_is_cut_where_a_stop_string_starts(chunks, stops):
    scanner = StopScanner(stops)
    shown = ""
    arrived = ""
    for chunk in chunks:
        shown = shown + scanner.push(chunk)
        arrived = arrived + chunk
        assert bool(scanner.found) == any(stop in arrived for stop in stops)
        if scanner.found:
            assert shown == arrived[: min(arrived.find(stop) for stop in stops if stop in arrived)]
            return
        assert any(stop.startswith(arrived[len(shown) :]) for stop in stops)
    assert shown + scanner.flush() == arrived


@given(st.lists(st.sampled_from([b"\xff", b"\x80", b"\xe4\xbd", b"\xf0", b"\x9f", b""]), min_size=100, max_size=300))
@settings(max_examples=30)
def test_a_run_of_invalid_bytes_takes_linear_time(invalid):
    pieces = [*invalid, b"\xe4", b"\xbd", b"\xa0", b"a", b"b"]
    windows = []
    detokenizer = Detokenizer(lambda window: windows.append(len(window)) or decode(window), [])
    assert "".join(map(detokenizer.push, pieces)) + detokenizer.flush() == decode(pieces)
    assert sum(size > 64 for size in windows) <= 1
