"""Terminals for the JSON numbers between two bounds, in llguidance's Lark, where `&` intersects and `~` negates.

llguidance's own ranges pass through float64, so they miss large integers. They also allow 0 in (0, 0.1], and forbid
0.9 below 0.95.
"""

import itertools
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.json_schema import BOUNDS

EXACT_IN_FLOAT = 2**53  # float64 holds every integer below it

_LARGEST_BOUND = 10**309  # past every float64
_MOST_MULTIPLES = 1000  # the most multiples that a terminal lists one by one
_INTEGER = "/0|[1-9][0-9]*/"
_FRACTION = r"(\.[0-9]+)?"
_MANTISSA = f"/[1-9]{_FRACTION}/"
_EXPONENT = "/[eE][+-]?0?(0|[1-9][0-9]{0,2})/"
# Decimal places allowed beyond those of the bounds. With no limit, a model that wants a forbidden 0 writes zeros
# for ever.
_DECIMALS = 20

Bound = Decimal | None


def number_terminal(schema: Mapping[str, Any], *, is_integer: bool) -> str | None:
    """A terminal for the numbers within the schema's bounds. None if no number is within them."""
    low, high = _inclusive_bounds(schema, Fraction(1) if is_integer else None)
    bounds = [Decimal(str(schema[key])) for key in BOUNDS if key in schema]
    decimals = 0 if is_integer else _DECIMALS + max(len(_digits(bound)[1]) for bound in bounds)
    return _signed_range(low, high, decimals)


def multiples_terminal(schema: Mapping[str, Any]) -> str | None:
    """A terminal for a number with `multipleOf` and bounds.

    None unless the step is a power of ten below 1, or has few multiples within the bounds.
    """
    step = Decimal(str(schema["multipleOf"])).normalize()
    low, high = _inclusive_bounds(schema, Fraction(step))
    if step < 1 and step.as_tuple().digits == (1,):
        within = _signed_range(low, high, _DECIMALS - step.adjusted())
        return within and rf"{within} & /-?[0-9]+(\.[0-9]{{1,{-step.adjusted()}}}0*)?/"
    if low is None or high is None or not 0 <= (high - low) / step < _MOST_MULTIPLES:
        return None
    multiples = (low + count * step for count in range(int((high - low) / step) + 1))
    return " | ".join(('"-" ' if number < 0 else "") + _plain_equal_to(number) for number in multiples)


def _inclusive_bounds(schema: Mapping[str, Any], step: Fraction | None) -> tuple[Bound, Bound]:
    lows = [
        _least_allowed(schema[key], key != "minimum", step) for key in ("minimum", "exclusiveMinimum") if key in schema
    ]
    highs = [
        _least_allowed(-schema[key], key != "maximum", step) for key in ("maximum", "exclusiveMaximum") if key in schema
    ]
    return max(lows, default=None), max(highs).copy_negate() if highs else None


def _least_allowed(bound: float, is_exclusive: bool, step: Fraction | None) -> Decimal:
    """The least number that a lower bound allows, among the multiples of `step` or else the floats."""
    if not abs(bound) < _LARGEST_BOUND:
        raise RequestError("a schema's bounds must be between -1e309 and 1e309")
    if abs(bound) >= EXACT_IN_FLOAT:
        return Decimal(int(bound) + is_exclusive)
    if step is None:
        return Decimal(str(math.nextafter(bound, math.inf) if is_exclusive else bound))
    steps = Fraction(str(bound)) / step
    least = step * (math.floor(steps) + 1 if is_exclusive else math.ceil(steps))
    return Decimal(least.numerator) / least.denominator


def _signed_range(low: Bound, high: Bound, decimals: int, plus: str = "", minus: str = '"-"') -> str | None:
    """A terminal for the numbers from `low` to `high`, with up to `decimals` decimal places. None if there are none."""
    if low is not None and high is not None and low > high:
        return None
    is_integer = decimals == 0

    def between(least: Bound, most: Bound) -> str:
        conditions = []
        if least is not None and least > 0:
            conditions.append(_at_least(least, is_integer=is_integer))
        if most is not None:
            conditions.append(f"(~{_at_least(most, is_integer=is_integer)} | {_equal_to(most, is_integer=is_integer)})")
        if is_integer:
            return " & ".join([_INTEGER, *conditions])
        plain = " & ".join([rf"/(0|[1-9][0-9]*)(\.[0-9]{{1,{decimals}}})?/", *conditions])
        # A mantissa must be within the bounds too, or a model that wants 1.5 below 1 could begin it and never end it.
        scientific = " & ".join([f"(({_MANTISSA} & {plain}) {_EXPONENT})", *conditions])
        return f"({plain} | {scientific})"

    options = []
    if high is None or high >= 0:
        options.append(f"{plus} ({between(low, high)})")
    if low is None or low < 0:
        negated = [None if bound is None else bound.copy_negate() for bound in (high, low)]
        options.append(f"{minus} ({between(*negated)} & ~{_plain_equal_to(Decimal(0))})")
    return f"({' | '.join(options)})"


def _digits(number: Decimal) -> tuple[str, str]:
    """Returns the digits before the point, and the digits after it without trailing zeros."""
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _mantissa(number: Decimal) -> Decimal:
    digits = number.as_tuple().digits
    return Decimal((0, digits, 1 - len(digits)))


def _exponents(low: int, high: int | None) -> str:
    most = None if high is None else Decimal(high)
    return "/[eE]/ " + str(_signed_range(Decimal(low), most, decimals=0, plus='"+"? "0"?', minus='"-" "0"?'))


def _equal_to(number: Decimal, *, is_integer: bool) -> str:
    if is_integer or not number:
        return _plain_equal_to(number)
    exponent = _exponents(number.adjusted(), number.adjusted())
    return f"({_plain_equal_to(number)} | {_plain_equal_to(_mantissa(number))} {exponent})"


def _plain_equal_to(number: Decimal) -> str:
    whole, fraction = _digits(number)
    return (
        rf"/{_digits_regex(whole)}\.{_digits_regex(fraction)}0*/" if fraction else rf"/{_digits_regex(whole)}(\.0+)?/"
    )


def _at_least(number: Decimal, *, is_integer: bool) -> str:
    """A terminal for the unsigned numbers that are not below `number`."""
    if not number:
        return "/.*/"
    if is_integer:
        return _plain_at_least(number)
    exponent = number.adjusted()
    same_exponent = f"({_MANTISSA} & {_plain_at_least(_mantissa(number))}) {_exponents(exponent, exponent)}"
    return f"({_plain_at_least(number)} | {same_exponent} | {_MANTISSA} {_exponents(exponent + 1, None)})"


def _plain_at_least(number: Decimal) -> str:
    """A regex for the numbers without an exponent that are not below `number`.

    A larger number has more digits before its point, or else it is larger at the first digit that differs.
    """
    whole, fraction = _digits(number)
    options = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}"]
    leading = whole if fraction else whole.rstrip("0")
    for place, digit in enumerate(leading):
        if digit != "9":
            options.append(
                f"{_digits_regex(whole[:place])}[{int(digit) + 1}-9][0-9]{{{len(whole) - place - 1}}}{_FRACTION}"
            )
    if not fraction:
        return f"/{'|'.join(options)}|{leading}[0-9]{{{len(whole) - len(leading)}}}{_FRACTION}/"
    start = rf"{whole}\."
    for digit, run in itertools.groupby(fraction):
        count = len(list(run))
        if digit != "9":
            options.append(f"{start}{digit}{{0,{count - 1}}}[{int(digit) + 1}-9][0-9]*")
        start += f"{digit}{{{count}}}"
    return f"/{'|'.join(options)}|{start}[0-9]*/"


def _digits_regex(digits: str) -> str:
    """A regex for the digits, in which a long run of zeros is written as `0{n}`."""
    return re.sub("0{8,}", lambda zeros: f"0{{{len(zeros[0])}}}", digits)
