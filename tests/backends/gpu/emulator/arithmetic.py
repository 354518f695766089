"""Instructions that each thread computes from its own registers.

A decoder takes a statement and a block, and returns a step: a function of the mask of active threads.
"""

import functools
import operator

import ml_dtypes
import numpy as np

from tests.backends.gpu.emulator.parsing import elements
from tests.backends.gpu.emulator.registers import THREADS, assign, bits_of, dtype_of, is_float

_TINY = 2.0**-126  # the least normal float32 and bfloat16
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_INTEGER = _LOGIC | {
    "not": operator.invert,
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}
_FLOAT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "mad": lambda a, b, c: a * b + c,
    "neg": operator.neg,
    "abs": np.abs,
    "min": lambda *x: functools.reduce(np.fmin, x),
    "max": lambda *x: functools.reduce(np.fmax, x),
    "copysign": lambda sign, x: np.copysign(x, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
}
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED_ORDERS = {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_DIRECTIONS = {"rz": 0.0, "rm": -np.inf, "rp": np.inf}


def _step(statement, block, function, result, *sources):
    """Sets the first operand, of type `result`, to a function of the others, of types `sources`."""
    first, *others = statement.operands
    target = block.registers.view(first, result)
    operands = [block.registers.view(*each) for each in zip(others, sources, strict=True)]
    return lambda active: assign(target, function(*operands), active)


def _then(first, second):
    return lambda *x: second(first(*x))


def _arithmetic(statement, block):
    if is_float(statement.types[0]):
        return _float_arithmetic(statement, block)
    if statement.opcode in ("mul", "mad"):
        return _integer_product(statement, block)
    (kind,), function = statement.types, _INTEGER[statement.opcode]
    if statement.take("relu"):
        function = _then(function, lambda x: np.maximum(x, 0))
    return _step(statement, block, function, *[kind] * len(statement.operands))


def _integer_product(statement, block):
    (kind,), part = statement.types, statement.take("lo", "hi", "wide")
    bits = bits_of(kind)
    result = f"{kind[0]}{2 * bits}" if part == "wide" else kind
    exact = dtype_of(f"{kind[0]}{2 * bits}") if bits < 64 else object

    def product(a, b, addend=0):
        if part == "lo":
            return a * b + addend
        whole = a.astype(exact) * b.astype(exact)
        return (whole if part == "wide" else (whole >> bits).astype(a.dtype)) + addend

    return _step(statement, block, product, result, *[kind, kind, result][: len(statement.operands) - 1])


def _float_arithmetic(statement, block):
    """In float64, then rounded. So an approximate instruction gives the best result that a GPU may."""
    result, count, function = statement.types[0], len(statement.operands) - 1, _FLOAT[statement.opcode]
    if statement.take("approx", "full") == "approx" and statement.opcode == "div":
        function = _approximate_quotient
    if statement.take("NaN"):
        function = functools.partial(_with_nan, function)
    # With two types, as since sm_100, all sources but the last have the narrower one.
    sources = [statement.types[-1]] * (count - 1) + [result]
    return _step(statement, block, _rounded(statement, function, result), result, *sources)


def _approximate_quotient(a, b):
    return a * _flushed(1 / b)


def _with_nan(extremum, *x):
    return np.where(np.isnan(x).any(0), np.nan, extremum(*x))


def _flushed(x):
    return np.where(np.abs(x) < _TINY, 0 * x, x)


def _rounded(statement, function, result):
    """`function` in float64, under the modifiers that floats share."""
    dtype, flushes = dtype_of(result), statement.take("ftz")
    if flushes and dtype == np.float16:
        raise NotImplementedError("ftz on float16")

    def wide(*x):
        return function(*[each.astype(np.float64) for each in x])

    def flushing(*x):
        return _flushed(function(*[_flushed(each.astype(np.float64)) for each in x]))

    compute = flushing if flushes else wide
    if statement.take("relu"):
        compute = _then(compute, lambda x: np.maximum(x, 0))
    if statement.take("sat"):
        compute = _then(compute, lambda x: np.clip(np.nan_to_num(x), 0, 1))
    if statement.take("satfinite"):
        most = float(ml_dtypes.finfo(dtype).max)
        compute = _then(compute, lambda x: np.clip(x, -most, most))
    if (mode := statement.take("rn", *_DIRECTIONS)) in _DIRECTIONS:
        compute = _then(compute, functools.partial(_round_toward, _DIRECTIONS[mode], dtype))
    return compute


def _round_toward(goal, dtype, x):
    nearest = x.astype(dtype)
    is_beyond = np.sign(nearest.astype(np.float64) - x) == -np.sign(goal - x)
    return np.where(is_beyond, np.nextafter(nearest, dtype.type(goal)), nearest)


def _convert(statement, block):
    (result, source), (first, *others) = statement.types, statement.operands
    whole = _TO_INTEGER.get(statement.take(*_TO_INTEGER), np.positive)
    if is_float(result):
        # Of two sources, the first goes to the upper half.
        function = _rounded(statement, whole if len(others) == 1 else lambda high, low: np.stack([low, high]), result)
        return _step(statement, block, function, result, *[source] * len(others))
    dtype, saturates = dtype_of(result), statement.take("sat") or is_float(source)
    target, x, limits = block.registers.extending(first, result), block.registers.view(*others, source), np.iinfo(dtype)
    statement.take("ftz")

    def saturated():
        return np.clip(np.nan_to_num(whole(x.astype(np.float64))), limits.min, limits.max)

    return lambda active: assign(target, (saturated() if saturates else x).astype(dtype), active)


def _comparison(statement, kind):
    name = statement.modifiers.pop(0)
    if not is_float(kind):
        return (_ORDERS | _UNSIGNED_ORDERS)[name]

    def compare(a, b):
        is_unordered = np.isnan(a) | np.isnan(b)
        if name in ("nan", "num"):
            return is_unordered == (name == "nan")
        return np.where(is_unordered, name.endswith("u"), _ORDERS[name[:2]](a, b))

    return _rounded(statement, compare, kind)


def _set_predicate(statement, block):
    """A second target gets the opposite, or the result for the upper half of a pair."""
    (kind,), (targets, a, b, *third) = statement.types, statement.operands
    compare, combine = _comparison(statement, kind), _LOGIC.get(statement.take(*_LOGIC))
    targets, sources = block.registers.views(elements(targets), "pred"), block.registers.views([a, b], kind)
    other, is_pair = block.registers.views(third, "pred"), kind.endswith("x2")

    def step(active):
        holds = compare(*sources).astype(bool)
        for target, value in zip(targets, holds if is_pair else (holds, ~holds)):
            assign(target, combine(value, *other) if combine else value, active)

    return step


def _set(statement, block):
    """True is 1.0 in a float, and all ones in an integer or in its half."""
    result, kind = statement.types
    compare = _comparison(statement, kind)
    if is_float(result):
        return _step(statement, block, compare, result, kind, kind)
    result = "b16x2" if kind.endswith("x2") else result
    return _step(statement, block, lambda a, b: -compare(a, b).astype(int), result, kind, kind)


def _select(statement, block):
    kind = f"b{bits_of(*statement.types)}"
    return _step(statement, block, lambda a, b, condition: np.where(condition, a, b), kind, kind, kind, "pred")


def _move(statement, block):
    """It also packs `{low, high}` into a register, and unpacks it."""
    (kind,), (targets, sources) = statement.types, map(elements, statement.operands)
    if len(targets) == len(sources):
        return _step(statement, block, lambda x: x, kind, kind)
    is_packing = len(sources) > 1
    (whole,), parts = (targets, sources) if is_packing else (sources, targets)
    narrow = f"b{bits_of(kind) // len(parts)}"
    pairs = list(zip(block.registers.pieces(whole, narrow), block.registers.views(parts, narrow)))
    pairs = pairs if is_packing else [pair[::-1] for pair in pairs]

    def step(active):
        for target, source in pairs:
            assign(target, source, active)

    return step


def _shift(statement, block):
    (kind,), shift = statement.types, np.left_shift if statement.opcode == "shl" else np.right_shift
    bits = bits_of(kind)
    return _step(statement, block, lambda x, by: shift(x, np.minimum(by, bits).astype(x.dtype)), kind, kind, "u32")


def _joined(low, high):
    return low | high.astype(np.uint64) << 32


def _funnel_shift(statement, block):
    is_left, wraps = statement.take("l", "r") == "l", statement.take("wrap", "clamp") == "wrap"

    def shift(low, high, by):
        by = by & 31 if wraps else np.minimum(by, 32)
        return _joined(low, high) << by >> 32 if is_left else _joined(low, high) >> by

    return _step(statement, block, shift, *["b32"] * 4)


def _extract_field(statement, block):
    (kind,) = statement.types
    bits = bits_of(kind)

    def extract(x, start, size):
        start, size = (np.minimum(each & 255, bits).astype(x.dtype) for each in (start, size))
        above = bits - np.minimum(start + size, bits)
        return np.where(size == 0, 0, x << above >> (above + start))

    return _step(statement, block, extract, kind, kind, "u32", "u32")


def _insert_field(statement, block):
    def insert(field, x, start, size):
        mask = ((np.ones_like(x) << (size & 255)) - 1) << (start & 255)
        return x & ~mask | field << (start & 255) & mask

    return _step(statement, block, insert, *statement.types * 3, "u32", "u32")


def _three_way_logic(statement, block):
    table = int(statement.operands[-1], 0)
    rows = [row for row in range(8) if table >> row & 1]

    def logic(a, b, c, _):
        result = 0
        for row in rows:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return _step(statement, block, logic, *["b32"] * 5)


def _permute_bytes(statement, block):
    """Each nibble of the selector picks one of eight bytes, or with its top bit that byte's sign."""
    places = np.arange(4, dtype=np.uint32)[:, None]

    def permute(low, high, selector):
        nibbles = selector >> 4 * places
        picked = _joined(low, high) >> 8 * (nibbles & 7) & 255
        return (np.where(nibbles & 8, (picked >> 7) * 255, picked) << 8 * places).sum(0)

    return _step(statement, block, permute, *["b32"] * 4)


def _count_bits(statement, block):
    (kind,) = statement.types

    def leading_zeros(x):
        return np.fromiter((bits_of(kind) - each.bit_length() for each in x.tolist()), int, THREADS)

    return _step(statement, block, np.bitwise_count if statement.opcode == "popc" else leading_zeros, "u32", kind)


DECODERS = dict.fromkeys(_INTEGER | _FLOAT, _arithmetic) | {
    "cvt": _convert,
    "setp": _set_predicate,
    "set": _set,
    "selp": _select,
    "mov": _move,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract_field,
    "bfi": _insert_field,
    "lop3": _three_way_logic,
    "prmt": _permute_bytes,
    "popc": _count_bits,
    "clz": _count_bits,
}
