"""The instructions that work on registers alone. An approximate function, such as `ex2.approx`, is rounded exactly."""

import functools
import operator

import numpy as np

from tests.gpu.ptx.faults import require
from tests.gpu.ptx.instruction_set import instruction
from tests.gpu.ptx.machine import THREADS, as_dtype
from tests.gpu.ptx.values import read_numbers, storage, write_numbers

INTEGER = r"[su](16|32|64)"
BITS = r"b(16|32|64)"
FLOAT = r"(f32|b?f16)(x2)?"

_U32 = np.dtype(np.uint32)
_PREDICATE = np.dtype(bool)
_LANES = np.arange(THREADS)[:, None] % 32

on_registers = functools.partial(instruction, registers_only=True)


def _sources(warpgroup, current):
    return [read_numbers(warpgroup, operand, current.type) for operand in current.operands[1:]]


def _flush_subnormals(x):
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x)


def _elementwise(pattern, function):
    """Defines an instruction whose operands and result have one type."""

    @on_registers(pattern)
    def run(warpgroup, current):
        sources = _sources(warpgroup, current)
        if "ftz" in current.modifiers:
            result = _flush_subnormals(function(*map(_flush_subnormals, sources)))
        else:
            result = function(*sources)
        write_numbers(warpgroup, current.operands[0], result, current.type)


def _fused_multiply_add(a, b, c):
    return a.astype(np.float64) * b + c


def _fused_multiply_add_down(a, b, c):
    exact = _fused_multiply_add(a, b, c)
    nearest = exact.astype(np.float32)
    return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _in_float64(function):
    """NumPy's float32 functions may round an element by its place in the array."""
    return lambda x: function(x.astype(np.float64))


def _high_half(a, b):
    wide = f"{a.dtype.kind}{2 * a.itemsize}" if a.itemsize < 8 else object
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


_elementwise(rf"add.{INTEGER}|add(.rn)?.{FLOAT}", operator.add)
_elementwise(rf"sub.{INTEGER}|sub(.rn)?.{FLOAT}", operator.sub)
_elementwise(rf"mul.lo.{INTEGER}|mul(.rn)?.{FLOAT}", operator.mul)
_elementwise(rf"mul.hi.{INTEGER}", _high_half)
_elementwise(rf"mad.lo.{INTEGER}", lambda a, b, c: a * b + c)
_elementwise(rf"fma.rn.{FLOAT}", _fused_multiply_add)
_elementwise(r"fma.rm.f32", _fused_multiply_add_down)
_elementwise(rf"div.{INTEGER}", lambda a, b: (a - np.fmod(a, b)) // b)
_elementwise(rf"rem.{INTEGER}", np.fmod)
_elementwise(r"div.(rn|full|approx)(.ftz)?.f32", operator.truediv)
_elementwise(rf"neg.({INTEGER}|{FLOAT})", operator.neg)
_elementwise(rf"abs.({INTEGER}|{FLOAT})", np.abs)
_elementwise(rf"min.({INTEGER}|{FLOAT})", np.fmin)
_elementwise(rf"max.({INTEGER}|{FLOAT})", np.fmax)
_elementwise(r"min.relu.s32", lambda a, b: np.maximum(np.minimum(a, b), 0))
_elementwise(r"max.relu.s32", lambda a, b: np.maximum(np.maximum(a, b), 0))
_elementwise(rf"min.NaN.{FLOAT}", lambda *sources: functools.reduce(np.minimum, sources))
_elementwise(rf"max.NaN.{FLOAT}", lambda *sources: functools.reduce(np.maximum, sources))
_elementwise(r"ex2.approx(.ftz)?.f32", _in_float64(np.exp2))
_elementwise(r"lg2.approx(.ftz)?.f32", _in_float64(np.log2))
_elementwise(r"rsqrt.approx(.ftz)?.f32", _in_float64(lambda x: 1 / np.sqrt(x)))
_elementwise(r"rcp.(rn|approx)(.ftz)?.f32", np.reciprocal)
_elementwise(rf"and.({BITS}|pred)", operator.and_)
_elementwise(rf"or.({BITS}|pred)", operator.or_)
_elementwise(rf"xor.({BITS}|pred)", operator.xor)
_elementwise(rf"not.({BITS}|pred)", operator.invert)


@on_registers(r"(mul|mad).wide.[su](16|32)")
def _multiply_wide(warpgroup, current):
    narrow = storage(current.type)
    wide = np.dtype(f"{narrow.kind}{2 * narrow.itemsize}")
    a, b = (warpgroup.read(operand, narrow).astype(wide) for operand in current.operands[1:3])
    addend = warpgroup.read(current.operands[3], wide) if current.name == "mad" else 0
    warpgroup.write(current.operands[0], a * b + addend)


@on_registers(rf"shl.{BITS}|shr.({BITS}|{INTEGER})")
def _shift(warpgroup, current):
    """NumPy, like PTX, shifts every bit out for an amount past the width."""
    x = warpgroup.read(current.operands[1], storage(current.type))
    amount = np.minimum(warpgroup.read(current.operands[2], _U32), 64).astype(x.dtype)
    warpgroup.write(current.operands[0], x << amount if current.name == "shl" else x >> amount)


@on_registers(r"shf.[lr].(wrap|clamp).b32")
def _funnel_shift(warpgroup, current):
    low, high, amount = (source.astype(np.uint64) for source in _sources(warpgroup, current))
    amount = amount & 31 if "wrap" in current.modifiers else np.minimum(amount, 32)
    both = high << 32 | low
    result = both << amount >> 32 if "l" in current.modifiers else both >> amount
    warpgroup.write(current.operands[0], result.astype(np.uint32))


@on_registers(r"bfe.[su](32|64)")
def _extract_bits(warpgroup, current):
    x = warpgroup.read(current.operands[1], storage(current.type))
    first, count = (warpgroup.read(operand, _U32).astype(x.dtype) & 255 for operand in current.operands[2:])
    unused = np.maximum(8 * x.itemsize, count) - count
    warpgroup.write(current.operands[0], np.where(count > 0, x >> first << unused >> unused, 0))


@on_registers(r"bfi.b32")
def _insert_bits(warpgroup, current):
    field, base, first, count = _sources(warpgroup, current)
    first = first & 255
    mask = ~(np.uint32(0xFFFFFFFF) << (count & 255)) << first
    warpgroup.write(current.operands[0], base & ~mask | field << first & mask)


@on_registers(r"lop3.b32")
def _logic_of_three(warpgroup, current):
    """The truth table has a bit for each combination, where the first source is the highest bit of the index."""
    a, b, c = (warpgroup.read(operand, _U32) for operand in current.operands[1:4])
    table = current.operands[4]

    def of_last(two_bits):
        return [c & 0, ~c, c, ~(c & 0)][two_bits & 3]

    def of_last_two(four_bits):
        return b & of_last(four_bits >> 2) | ~b & of_last(four_bits)

    warpgroup.write(current.operands[0], a & of_last_two(table >> 4) | ~a & of_last_two(table))


@on_registers(r"prmt.b32")
def _permute_bytes(warpgroup, current):
    low, high, selectors = _sources(warpgroup, current)
    result = np.uint32(0)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = np.where(selector & 4, high, low) >> 8 * (selector & 3) & 255
        if (selector & 8).any():
            byte = np.where(selector & 8, (byte >> 7) * 255, byte)
        result = result | byte << 8 * place
    warpgroup.write(current.operands[0], result)


@on_registers(rf"selp.({BITS}|{INTEGER}|f32)")
def _select(warpgroup, current):
    a, b = (warpgroup.read(operand, storage(current.type)) for operand in current.operands[1:3])
    warpgroup.write(current.operands[0], np.where(warpgroup.read(current.operands[3], _PREDICATE), a, b))


_COMPARISON = r"((eq|ne|lt|le|gt|ge)u?|nan|num)"


@on_registers(rf"setp.{_COMPARISON}(.(and|or|xor))?.({BITS}|{INTEGER}|f32)")
def _compare(warpgroup, current):
    a, b = (read_numbers(warpgroup, operand, current.type) for operand in current.operands[1:3])
    test = current.modifiers[0]
    is_unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        result = is_unordered == (test == "nan")
    else:
        result = np.where(is_unordered, test.endswith("u"), getattr(operator, test[:2])(a, b))
    if len(current.operands) == 4:
        combine = getattr(np, f"logical_{current.modifiers[1]}")
        result = combine(result, warpgroup.read(current.operands[3], _PREDICATE))
    require(isinstance(current.operands[0], str), "a second destination is not supported")
    warpgroup.write(current.operands[0], result)


@on_registers(rf"mov.({BITS}|{INTEGER}|f32|pred)")
def _move(warpgroup, current):
    destination, source = current.operands
    dtype = storage(current.type)
    if isinstance(source, list):
        part = np.dtype(f"u{dtype.itemsize // len(source)}")
        parts = [
            warpgroup.read(operand, part).astype(dtype) << 8 * part.itemsize * index
            for index, operand in enumerate(source)
        ]
        warpgroup.write(destination, functools.reduce(operator.or_, parts))
    elif isinstance(destination, list):
        part = np.dtype(f"u{dtype.itemsize // len(destination)}")
        whole = warpgroup.read(source, dtype)
        for index, name in enumerate(destination):
            warpgroup.write(name, (whole >> 8 * part.itemsize * index).astype(part))
    else:
        _rename(warpgroup, destination, source, dtype)


def _rename(warpgroup, destination, source, dtype):
    """LLVM copies registers around `wgmma` freely, and ptxas gives both names one register. So they share a state."""
    value = as_dtype(warpgroup.peek(source), dtype)
    group = warpgroup.in_flight.get(source)
    is_unfenced = source in warpgroup.unfenced
    warpgroup.in_flight.pop(destination, None)
    warpgroup.being_read.pop(destination, None)
    warpgroup.write(destination, value)
    if group is not None:
        warpgroup.in_flight[destination] = group
    if not is_unfenced:
        warpgroup.unfenced.discard(destination)


@on_registers(r"cvta(.to)?.(global|param).u64")
def _convert_address(warpgroup, current):
    """Those spaces' addresses are also their generic ones."""
    warpgroup.write(current.operands[0], warpgroup.read(current.operands[1], storage("u64")))


@on_registers(r"cvt.[su](8|16|32|64).[su](8|16|32|64)")
def _convert_integer(warpgroup, current):
    result_type, source_type = map(storage, current.types)
    warpgroup.write(current.operands[0], warpgroup.read(current.operands[1], source_type).astype(result_type))


@on_registers(r"cvt.(rzi|rni).[su](16|32).f32")
def _convert_to_integer(warpgroup, current):
    x = warpgroup.read(current.operands[1], storage("f32")).astype(np.float64)
    limits = np.iinfo(storage(current.types[0]))
    rounded = np.trunc(x) if "rzi" in current.modifiers else np.rint(x)
    warpgroup.write(current.operands[0], np.clip(np.nan_to_num(rounded), limits.min, limits.max).astype(limits.dtype))


@on_registers(r"cvt.(rni|sat).f32.f32")
def _round_or_saturate(warpgroup, current):
    x = warpgroup.read(current.operands[1], storage("f32"))
    warpgroup.write(current.operands[0], np.rint(x) if "rni" in current.modifiers else np.clip(np.nan_to_num(x), 0, 1))


@on_registers(r"cvt.f32.b?f16|cvt.rn.(f32|b?f16).([su](8|16|32)|f32|b?f16)")
def _convert_to_float(warpgroup, current):
    result_type, source_type = current.types
    x = read_numbers(warpgroup, current.operands[1], source_type)
    x = x.reshape(*x.shape[:2], *[1] * (result_type != "f32"))
    write_numbers(warpgroup, current.operands[0], x.astype(np.float32), result_type)


@on_registers(r"cvt.rn.b?f16x2.f32|cvt.rn.satfinite.e4m3x2.f32")
def _convert_pair(warpgroup, current):
    high, low = _sources(warpgroup, current)
    pair = np.stack(np.broadcast_arrays(low, high), axis=-1)
    if "satfinite" in current.modifiers:
        pair = np.clip(pair, -448, 448)
    write_numbers(warpgroup, current.operands[0], pair, current.types[0])


@instruction(r"shfl.sync.(idx|bfly).b32")
def _shuffle(warpgroup, current):
    destination, source, lane, clamp, members = current.operands
    require(warpgroup.scalar(clamp) == 31, "only shuffles over a whole warp are supported")
    _require_whole_warps(warpgroup, members)
    lane = warpgroup.read(lane, _U32) & 31
    sources = np.arange(THREADS)[:, None] - _LANES + (_LANES ^ lane if "bfly" in current.modifiers else lane)
    values = warpgroup.read(source, _U32)
    if len(values) > 1:
        values = values[sources[:, 0]] if sources.shape[1] == 1 else np.take_along_axis(values, sources, axis=0)
    warpgroup.write(destination, values)


@instruction(r"redux.sync.(add|min|max).[su]32|redux.sync.(min|max).NaN.f32")
def _reduce_warp(warpgroup, current):
    destination, source, members = current.operands
    _require_whole_warps(warpgroup, members)
    values = warpgroup.read(source, storage(current.type))
    by_warp = np.broadcast_to(values, (THREADS, values.shape[1])).reshape(4, 32, -1)
    function = {"add": np.add, "min": np.minimum, "max": np.maximum}[current.modifiers[1]]
    warpgroup.write(destination, function.reduce(by_warp, axis=1, dtype=values.dtype).repeat(32, axis=0))


@instruction(r"elect.sync")
def _elect(warpgroup, current):
    (leader, is_leader), members = current.operands
    _require_whole_warps(warpgroup, members)
    warpgroup.write(leader, np.zeros((1, 1), np.uint32))
    warpgroup.write(is_leader, _LANES == 0)


def _require_whole_warps(warpgroup, members):
    by_warp = warpgroup.lanes.reshape(4, 32)
    require(warpgroup.scalar(members) == 0xFFFFFFFF, "only masks of a whole warp are supported")
    require((by_warp == by_warp[:, :1]).all(), "some lanes of a warp skip an instruction that names them")
