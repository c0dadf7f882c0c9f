"""What to write in place of a `wl` name that does not exist, such as one of Triton or PyTorch."""

from __future__ import annotations

import difflib
from collections.abc import Collection

_INSTEAD = {
    "rand rand_like rand4x uniform": "use wl.random(seed, index)",
    "randn randn_like randn4x normal": "use wl.random_normal(seed, index)",
    "randint randint4x philox": "use wl.random_bits(seed, index)",
    "dropout bernoulli": "use wl.where(wl.random(seed, index) >= rate, x / (1 - rate), 0)",
    "jit triton": "put @wl.kernel above the def",
    "autotune Config heuristics": "use kernel.tune(...), or give the kernel a wl.Schedule",
    "constexpr": "annotate the parameter as wl.Const",
    "program_id num_programs tile": "loop with for m in wl.parallel(extent), or with wl.grid",
    "arange iota": "an axis in arithmetic is its positions; make one with wl.whole(extent)",
    "range static_range": "use wl.serial for tiles, range for scalars, tuple(range(n)) to unroll",
    "make_block_ptr make_tensor_descriptor advance": "index the tensor with axes, as in x[m, n]",
    "cdiv": "write (a + b - 1) // b",
    "ones ones_like full_like": "use wl.full(axes, value)",
    "zeros_like": "use wl.zeros(axes, dtype)",
    "empty empty_like": "use wl.temporary(shape, dtype)",
    "cast to": "use tile.astype(dtype)",
    "view bitcast": "use tile.bitcast(dtype) to read the bits as another dtype",
    "half": "use wl.float16, as in tile.astype(wl.float16)",
    "float": "use wl.float32, as in tile.astype(wl.float32)",
    "double": "use wl.float64, as in tile.astype(wl.float64)",
    "int": "use wl.int32, as in tile.astype(wl.int32)",
    "long": "use wl.int64, as in tile.astype(wl.int64)",
    "int1": "use wl.bool",
    "shape T trans transpose permute reshape expand_dims unsqueeze squeeze broadcast_to expand": (
        "a tile has named axes in no order, and broadcasts by them; an axis has .start and .stop"
    ),
    "matmul mm bmm einsum": "use wl.dot(a, b, axis)",
    "gather index_select take_along_dim flip roll": "use wl.take(tile, axis, index)",
    "argsort": "wl.sort(tile, axis) gives the values and their positions",
    "scatter scatter_add index_add": "write t[indices] = tile, or t[indices] += tile",
    "associative_scan cumprod cummax cummin": "use wl.scan(combine, tiles, axis, identity)",
    "prod xor_sum": "use wl.reduce(combine, tiles, axis, identity)",
    "amax any": "use wl.max(tile, axis)",
    "amin all": "use wl.min(tile, axis)",
    "mean": "divide wl.sum(tile, axis) by the extent",
    "softmax": "write e = wl.exp(x - wl.max(x, axis)), then e / wl.sum(e, axis)",
    "masked_fill select": "use wl.where(condition, a, b)",
    "clip clamp_min clamp_max": "use wl.clamp(tile, min, max)",
    "relu": "write wl.maximum(x, 0)",
    "silu": "write x * wl.sigmoid(x)",
    "gelu": "write 0.5 * x * (1 + wl.erf(x * 0.5**0.5))",
    "softplus": "write wl.maximum(x, 0) + wl.log1p(wl.exp(-abs(x)))",
    "pow square": "write x ** y",
    "fma": "write a * b + c",
    "reciprocal fdiv div_rn": "write a / b",
    "rint nearbyint": "use wl.round",
    "trunc isinf isfinite atan fabs": "Python's math module takes tiles: use math.{name}",
    "nan pi e": "use math.{name}",
    "math libdevice extra": "the functions are in wl itself, as in wl.exp",
    "atomic_xchg": "use wl.atomic_exchange",
    "inline_asm_elementwise": "use wl.inline_ptx",
    "device_print static_print": "use Python's print",
    "device_assert static_assert": "use Python's assert",
    "debug_barrier syncthreads": "the compiler places the barriers",
    "multiple_of max_contiguous assume": "the compiler finds alignment from the arguments",
}
_BY_NAME = {name: hint for names, hint in _INSTEAD.items() for name in names.split()}


def equivalent(name: str) -> str:
    """How to say what another library calls `name`, or nothing."""
    return _BY_NAME.get(name, "").format(name=name)


def for_missing(name: str, public: Collection[str]) -> str:
    """A hint for `wl.name`, given the names that exist."""
    similar = difflib.get_close_matches(name, public, n=1, cutoff=0.75)
    spelling = f"did you mean {similar[0]}?" if similar else "dir(wl) lists the names"
    return equivalent(name) or spelling
