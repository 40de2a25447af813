"""Turns a schema's pattern, which may match anywhere in a string, into a regex for the whole string."""

import re

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|[$^|]", re.DOTALL)  # an escape, a class, an anchor or a bar


def as_whole_match(pattern: str, *, at_most: bool = True) -> str:
    """It is exact unless only some alternatives have an anchor. Then it matches fewer strings, or else more."""
    tokens = _TOKEN.findall(pattern)
    bare = _TOKEN.sub(lambda found: "" if found[0] in "^$" else found[0], pattern)
    anchors = tokens if at_most or "|" not in tokens else []
    before, after = ("" if anchor in anchors else "(?s:.*)" for anchor in "^$")
    return f"{before}(?:{bare}){after}"
