from hypothesis import given
from hypothesis import strategies as st

from jaxinfer.engine.text import Detokenizer, StopScanner

letters = st.text("abc", min_size=1, max_size=4)


def decode(pieces):
    return b"".join(pieces).decode(errors="replace")


@given(st.text("a é你🙂\ufffd", max_size=20), st.lists(st.integers(1, 5), min_size=80, max_size=80), st.integers(0, 3))
def test_characters_arrive_whole_however_tokens_cut_them(text, sizes, lost):
    data, pieces = text.encode()[: -lost or None], []
    for size in sizes:
        pieces, data = [*pieces, data[:size]], data[size:]
    detokenizer = Detokenizer(decode, [b"\xe4\xbd", b"\xa0"])
    assert "".join(map(detokenizer.push, pieces)) + detokenizer.flush() == decode(pieces)


@given(st.lists(letters, max_size=8), st.lists(letters, min_size=1, max_size=2))
def test_text_is_cut_where_a_stop_string_starts(chunks, stops):
    scanner, shown, arrived = StopScanner(stops), "", ""
    for chunk in chunks:
        shown, arrived = shown + scanner.push(chunk), arrived + chunk
        assert scanner.found == any(stop in arrived for stop in stops)
        if scanner.found:
            assert shown == arrived[: min(arrived.find(stop) for stop in stops if stop in arrived)]
            return
        assert any(stop.startswith(arrived[len(shown) :]) for stop in stops)
    assert shown + scanner.flush() == arrived
