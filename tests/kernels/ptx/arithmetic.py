"""What PTX's arithmetic instructions compute. The approximate ones are computed exactly."""

import numpy as np

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
ROUNDINGS = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}
_ORDERS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_PLAIN = {
    **LOGIC,
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "copysign": lambda sign, x: np.copysign(x, sign),
}
_UNKNOWN_MODIFIERS = {"sat", "rz", "rm", "rp", "cc"}


def flushed(x):
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x).astype(x.dtype)


def compare(test, a, b):
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        return unordered == (test == "nan")
    return _ORDERS[test.removesuffix("u")](a, b) | (unordered & test.endswith("u"))


def _product(parts, dtype, a, b, addend=None):
    wide = f"{dtype.kind}8" if dtype.kind in "iu" else "f8"
    product = a.astype(wide) * b.astype(wide)
    if "hi" in parts:
        product = (a.astype(object) * b.astype(object) >> 8 * dtype.itemsize).astype(wide)
    return product if addend is None else product + addend.astype(wide)


def _shift(name, dtype, x, places):
    width = 8 * dtype.itemsize
    within = np.minimum(places, width - 1).astype(dtype)
    if name == "shr" and dtype.kind == "i":
        return x >> within
    return np.where(places < width, x << within if name == "shl" else x >> within, 0)


def _funnel_shift(parts, low, high, places):
    both = high.astype(np.uint64) << 32 | low
    places = (places & 31 if "wrap" in parts else np.minimum(places, 32)).astype(np.uint64)
    return (both << places) >> 32 if "l" in parts else both >> places


def compute(parts, dtype, *values):
    name, is_integer = parts[0], dtype.kind in "iu"
    if _UNKNOWN_MODIFIERS.intersection(parts):
        raise NotImplementedError
    if name in _PLAIN:
        return _PLAIN[name](*values)
    if name in ("mul", "mad", "fma"):
        return _product(parts, dtype, *values)
    if name in ("shl", "shr"):
        return _shift(name, dtype, *values)
    if name == "shf":
        return _funnel_shift(parts, *values)
    if name in ("min", "max"):
        hands_on_nan = is_integer or "NaN" in parts
        return getattr(np, f"{name}imum" if hands_on_nan else f"f{name}")(*values)
    if name == "rem":
        return np.fmod(*values)
    if name == "div":
        a, b = values
        return (a - np.fmod(a, b)) // b if is_integer else a / b
    if name == "not":
        return values[0] ^ np.uint8(1) if parts[-1] == "pred" else ~values[0]
    if name == "bfe":
        x, start, length = values
        width = 8 * dtype.itemsize
        return (x << (width - start - length).astype(dtype)) >> (width - length).astype(dtype)
    raise NotImplementedError
