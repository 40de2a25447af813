"""A regular expression for each string format that is enforced. Every match is a valid value.

A few rare valid values have no match, such as a leap second, which most parsers refuse.
"""

_HEX = "[0-9a-fA-F]"

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"  # from 04 to 96
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"


def _in_order(first: str, second: str, third: str) -> str:
    """A regex for the counts of one to three neighbouring units of a duration, such as `1Y2M`."""
    from_second = f"[0-9]+{second}(?:[0-9]+{third})?"
    return f"(?:[0-9]+{first}(?:{from_second})?|{from_second}|[0-9]+{third})"


_DURATION = f"P(?:{_in_order(*'YMD')}(?:T{_in_order(*'HMS')})?|T{_in_order(*'HMS')}|[0-9]+W)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _groups(least: int, most: int) -> str:
    """A regex for `least` to `most` groups of an IPv6 address, with colons between them."""
    if most == 0:
        return ""
    some = f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(least, 1) - 1},{most - 1}}})"
    return some if least else f"{some}?"


_IPV6 = "(?:" + "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]) + ")"

_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_DOMAIN_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@{_DOMAIN_LABEL}(?:\.{_DOMAIN_LABEL})*"


def _uri_character(others: str = "") -> str:
    return f"(?:[a-zA-Z0-9._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_SEGMENTS = f"(?:/{_uri_character(':@')}*)*"
_AUTHORITY = rf"//(?:{_uri_character(':')}*@)?(?:\[{_IPV6}\]|{_uri_character()}*)(?::[0-9]*)?"
_FROM_ROOT = f"{_AUTHORITY}{_SEGMENTS}|/(?:{_uri_character(':@')}+{_SEGMENTS})?"
_QUERY_AND_FRAGMENT = rf"(?:\?{_uri_character(':@/?')}*)?(?:#{_uri_character(':@/?')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_FROM_ROOT}|{_uri_character(':@')}+{_SEGMENTS})?{_QUERY_AND_FRAGMENT}"
_RELATIVE_URI = f"(?:{_FROM_ROOT}|{_uri_character('@')}+{_SEGMENTS})?{_QUERY_AND_FRAGMENT}"
_VARIABLE = r"[a-zA-Z0-9_]+(?:\.[a-zA-Z0-9_]+)*(?::[1-9][0-9]{0,3}|\*)?"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE_URI}",
    "uri-template": rf"(?:{_uri_character(':@/?#')}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "uuid": _uuid(_HEX, _HEX),
    # As pydantic, Zod and OpenAPI name them.
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
}
# The international formats are written in their ASCII forms.
PATTERNS |= {f"idn-{name}": PATTERNS[name] for name in ("email", "hostname")}
PATTERNS |= {"iri": PATTERNS["uri"], "iri-reference": PATTERNS["uri-reference"]}
