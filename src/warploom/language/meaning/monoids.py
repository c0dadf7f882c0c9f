"""Refuses a combiner that is not associative, or an identity that it does not ignore.

Either would make the result depend on the schedule. Many combiners are right only for some values,
such as flags of 0 and 1, or a sum and a bound on it. So the samples are computed as the kernel
computes its tiles, and a law is broken only if it fails on each of several kinds of data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from warploom.ir import Block, Builder, Value, arithmetic, ops
from warploom.ir.arithmetic import Array
from warploom.ir.memo import Memo, Recursion, each
from warploom.language.tracer import refuse

_SAMPLES = 32
_TOLERANCE = 1e-3
Tuples = Sequence[Array]
Law = Callable[[Tuples, Tuples, Tuples], tuple[Tuples, Tuples]]
"""Gives two results that must be equal."""


def checked(monoid: ops.Monoid, tiles: Sequence[Value]) -> ops.Monoid:
    """The monoid, made safe against two identities. `tiles` are what it is to combine."""
    if monoid.kind:
        return monoid
    arguments, count = monoid.body.arguments, len(tiles)
    parts = zip(monoid.identity, arguments, strict=False)
    nothing = [np.full(_SAMPLES, number, x.dtype.numpy) for number, x in parts]
    captures = [np.ones(_SAMPLES, x.dtype.numpy) for x in arguments[2 * count :]]

    def f(a: Tuples, b: Tuples) -> Tuples:
        return [np.broadcast_to(x, _SAMPLES) for x in monoid.evaluate([*a, *b, *captures])]

    def witness(law: Law) -> list[str] | None:
        found = None
        for a, b, c in _samples(tiles):
            left, right = law(a, b, c)
            if (place := _difference(left, right)) is None:
                return None
            found = found or [_shown(parts, place) for parts in (a, b, c, left, right)]
        return found

    # With other captures, such as a modulus, the laws may hold where they fail with ones.
    if not captures and (found := witness(lambda a, b, c: (f(f(a, b), c), f(a, f(b, c))))):
        a, b, c, left, right = found
        refuse(
            f"the combiner is not associative: {a}, {b} and {c} give {left} if the first two are "
            f"combined first, and {right} if the last two are",
            "combine tuples that say what a run of positions does, as (a, x) does for h = a*h + x, "
            "or walk the axis with range",
        )
    laws: list[Law] = [lambda a, b, c: (f(nothing, a), a), lambda a, b, c: (f(a, nothing), a)]
    for law in laws if not captures else ():
        if found := witness(law):
            refuse(
                f"the combiner does not ignore the identity {_shown(nothing, 0)}: with it, "
                f"{found[0]} becomes {found[3]}",
                "give the value that changes nothing on either side, such as 1 for a product",
            )
    gives_nan = any(np.isnan(part).any() for part in f(nothing, nothing))
    return _guarded(monoid) if gives_nan else monoid


def _samples(tiles: Sequence[Value]) -> Iterator[list[Tuples]]:
    """Three elements of the tiles at a time, for each kind of data that they may be made from."""
    random = np.random.default_rng(0)

    def sample(
        choices: Sequence[float], common: Array | None, value: Value
    ) -> Recursion[Value, Array]:
        match value.op:
            case ops.Apply(function, arguments):
                return arithmetic.apply(function, (yield from each(arguments)), value.dtype)
            case ops.Broadcast(tile):
                return (yield tile)
            case ops.Constant(number):
                return np.full(_SAMPLES, number, value.dtype.numpy)
        numbers = random.choice(choices, _SAMPLES) if common is None else common
        return np.asarray(numbers if value.dtype.is_float else np.ceil(numbers)).astype(
            value.dtype.numpy
        )

    for choices, alike in product([(1, 2, 3, 4), (0, 1), (0.25, 0.5, 0.75)], [False, True]):
        commons = (random.choice(choices, _SAMPLES) if alike else None for _ in range(3))
        yield [list(map(Memo(partial(sample, choices, common)), tiles)) for common in commons]


def _difference(a: Tuples, b: Tuples) -> int | None:
    """The first sample in which two results are finite and far apart."""
    x, y = np.array(a, np.float64), np.array(b, np.float64)
    apart = np.isfinite(x) & np.isfinite(y) & ~np.isclose(x, y, _TOLERANCE, _TOLERANCE)
    return int(apart.any(0).argmax()) if apart.any() else None


def _shown(parts: Tuples, place: int) -> str:
    text = ", ".join(f"{part[place]:.4g}" for part in parts)
    return f"({text})" if len(parts) > 1 else text


def _guarded(monoid: ops.Monoid) -> ops.Monoid:
    """The monoid that gives `a` outright where `b` is the identity.

    Positions past the end of an axis hold the identity, and two of them may meet. A mean's
    combiner would then divide 0 by 0, and a softmax's would subtract -inf from -inf.
    """
    body, count = monoid.body, len(monoid.identity)
    b = Builder(Block(body.arguments, list(body.ops)))
    is_empty = b.all_of(map(b.equal, body.arguments[count : 2 * count], monoid.identity))
    assert is_empty
    pairs = zip(body.arguments, body.yields, strict=False)
    b.block.yields = tuple(b.select(is_empty, kept, result) for kept, result in pairs)
    return replace(monoid, body=b.block)
