"""Turns a schema's pattern, which may match anywhere in a string, into a regex for the whole string."""

import re

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|[$^|]", re.DOTALL)  # an escape, a class, an anchor or a bar


def as_whole_match(pattern: str, *, at_most: bool = True) -> str:
    """Returns a regex that matches a whole string if `pattern` matches somewhere in that string.

    The result can be inexact only if the pattern has both anchors and alternatives. It then matches too few strings
    with `at_most`, and too many without.
    """
    tokens = _TOKEN.findall(pattern)
    unanchored = _TOKEN.sub(lambda found: "" if found[0] in "^$" else found[0], pattern)
    anchors = tokens if at_most or "|" not in tokens else []
    before, after = ("" if anchor in anchors else "(?s:.*)" for anchor in "^$")
    return f"{before}(?:{unanchored}){after}"
