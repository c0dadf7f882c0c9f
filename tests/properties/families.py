"""Families of kernels that cover the language's operations and loops."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from warploom.ir import philox
from warploom.ir.dtypes import DTYPES

from .drawing import Drawing, Term, along, constant, located, spelled

_REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "argmax": np.argmax}
_REDUCTIONS |= {"argmin": np.argmin}
_PEAK = "(lambda f, g: (f[0] + g[0], wl.maximum(f[1], f[0] + g[1])))"
"""Combines runs' sums and their greatest running sums, from 0. It does not commute."""


def reduced_along(draw: Drawing, function: str, term: Term, axis: str) -> Term:
    draw.expect_exact(np.abs(term.value).sum(along(axis)))
    value = _REDUCTIONS[function](term.value, along(axis), keepdims=True).astype(np.float64)
    # Sums of integers widen, and argmax and argmin give positions.
    result = Term(f"wl.{function}({term.text}, {axis})", term.axes - {axis}, value)
    is_float = DTYPES[draw.dtype].is_float
    return result if is_float and not function.startswith("arg") else draw.converted(result)


def _running(function: np.ufunc, value: np.ndarray, axis: str, reverse: bool) -> np.ndarray:
    flip = along(axis) if reverse else ()
    return np.flip(function.accumulate(np.flip(value, flip), along(axis)), flip)


def _scanned(draw: Drawing, term: Term, axis: str, reverse: bool) -> Term:
    draw.expect_exact(np.abs(term.value).sum(along(axis)))
    text = f"wl.cumsum({term.text}, {axis}, {reverse})"
    result = Term(text, term.axes, _running(np.add, term.value, axis, reverse))
    return result if DTYPES[draw.dtype].is_float else draw.converted(result)


def _peaks(draw: Drawing, term: Term, axis: str, reverse: bool) -> Term:
    """The greatest running sum so far."""
    sums = np.maximum(_scanned(draw, term, axis, reverse).value, 0)
    text = f"wl.scan({_PEAK}, {_pairs(term)}, {axis}, (0, 0), {reverse})[1]"
    return Term(text, term.axes, _running(np.maximum, sums, axis, reverse))


def _peak(draw: Drawing, term: Term, axis: str) -> Term:
    value = _peaks(draw, term, axis, False).value.max(along(axis), keepdims=True)
    return Term(f"wl.reduce({_PEAK}, {_pairs(term)}, {axis}, (0, 0))[1]", term.axes - {axis}, value)


def _pairs(term: Term) -> str:
    return f"({term.text}, wl.maximum({term.text}, 0))"


def parallel_axes(draw: Drawing, most: int) -> str:
    """One to three axes with about so many positions together."""
    axes = draw.pick("m", "mn", "mn", "bmn")
    draw.size("b", 3)
    for axis in "mn":
        draw.size(axis, most if axes == "m" else round(most**0.5))
    return axes


def _random(draw: Drawing, axes: str) -> Term:
    """Small random integers, at indices whose rows start anywhere."""
    (seed_name, seed), (name, offset) = draw.integer(-(2**40), 2**40), draw.integer(-9, 9)
    index = replace(constant(offset), text=name)
    for axis in draw.shuffled(axes):
        step = draw.pick(1, 1, 4, 7)
        index = draw.combine(
            f"({{}} + {step} * {{}})", lambda a, b, s=step: a + s * b, index, draw.position(axis)
        )
    bits = philox.random_bits(np.int64(seed), index.value.astype(np.int64))
    text = draw.pick("(wl.random_bits({}, {}) >> 30)", "wl.floor(4 * wl.random({}, {}))")
    return draw.converted(Term(text.format(seed_name, index.text), index.axes, bits >> 30))


def elementwise(draw: Drawing) -> None:
    if draw.chance(0.25):
        draw.dtype = draw.pick("float16", "bfloat16")
    axes = parallel_axes(draw, 4096)
    with draw.loop("parallel", axes):
        term = draw.named("t", draw.tree(axes, 3))
        if draw.chance(0.3):
            term = draw.named("t", draw.join(term, _random(draw, axes)))
        for _ in range(draw.pick(1, 1, 2)):
            draw.store(draw.grow(term, 1))


def whole_rows(draw: Drawing) -> None:
    """Reductions and scans along a whole axis, whose results may broadcast back along it."""
    axes = draw.pick("m", "m", "bm")
    draw.size("b", 3)
    draw.size("m", 20)
    draw.size("k", draw.pick(16, 128, 1024))
    draw.whole("k")
    with draw.loop("parallel", axes):
        term = draw.named("row", draw.tree(axes + "k"))
        for step in range(draw.pick(1, 1, 2)):
            if draw.chance(0.3):
                scan = draw.pick(_scanned, _peaks)
                term = draw.named(f"t{step}", scan(draw, term, "k", draw.chance(0.3)))
                continue
            if draw.chance(0.2):
                reduced = _peak(draw, term, "k")
            else:
                reduced = reduced_along(draw, draw.pick(*_REDUCTIONS), term, "k")
            reduced = draw.named(f"r{step}", reduced)
            if draw.chance(0.4):
                term = reduced
                break
            term = draw.named(f"t{step}", draw.join(term, reduced))
        draw.store(draw.grow(term, 1))


def reordered_rows(draw: Drawing) -> None:
    """A sort, a top-k or a take along a whole axis, with many ties."""
    axes = draw.pick("m", "m", "bm")
    draw.size("b", 2)
    draw.size("m", 9)
    draw.size("k", draw.pick(16, 128, 512))
    draw.sizes["e"] = draw.random.randint(1, min(draw.sizes["k"], 40))
    draw.whole("k")
    draw.whole("e")
    with draw.loop("parallel", axes):
        row, function = draw.tree(axes + "k"), draw.pick("sort", "topk", "take")
        if function == "take":
            index = draw.plain(draw.pick("e", "me", "k"), "int32", (-1, draw.sizes["k"]))
            if draw.chance(0.4):
                flips, own = draw.pick(1, 2, 9, 64), draw.position("k")
                index = Term(f"k ^ {flips}", own.axes, own.value.astype(np.int64) ^ flips)
            (places,), inside = located([index], [draw.sizes["k"]])
            value = np.take_along_axis(row.value, places, along("k")) * inside
            text = f"wl.take({row.text}, k, {index.text})"
            draw.store(draw.grow(Term(text, row.axes - {"k"} | index.axes, value), 1))
            return
        descending = function == "topk" or draw.chance(0.5)
        draw.line(
            f"t, at = wl.{function}({row.text}, k, {descending if function == 'sort' else 'e'})"
        )
        order = np.argsort(-row.value if descending else row.value, along("k"), kind="stable")
        found = {"t": np.take_along_axis(row.value, order, along("k")), "at": order}
        for name in draw.some(found):
            term = Term(name, row.axes, found[name])
            if function == "topk":
                first = term.value.take(range(draw.sizes["e"]), along("k"))
                term = Term(name, row.axes - {"k"} | {"e"}, first.swapaxes(along("k"), along("e")))
            draw.store(draw.grow(draw.converted(term), 1))


def serial_reduction(draw: Drawing) -> None:
    """A value that is carried along a serial axis, which may have run-time bounds."""
    axes = parallel_axes(draw, 100)
    draw.size("k", 200)
    function = draw.pick("sum", "max", "min")
    initial, update, combine = {
        "sum": (1, "acc += {}", np.add),
        "max": (-99, "acc = wl.maximum(acc, {})", np.maximum),
        "min": (99, "acc = wl.minimum(acc, {})", np.minimum),
    }[function]
    extent, start, stop = "$k", 0, draw.sizes["k"]
    if draw.chance(0.3):
        start_name, start = draw.integer(0, stop - 1)
        stop_name, stop = draw.integer(start + 1, stop)
        extent = f"({start_name}, {stop_name})"
    with draw.loop("parallel", axes):
        draw.line(f"acc = wl.full({spelled(axes)}, {initial}, wl.{draw.dtype})")
        with draw.loop("serial", "k", extent):
            term = draw.tree(axes + "k")
            term = replace(term, value=term.value.take(range(start, stop), along("k")))
            reduced = reduced_along(draw, function, term, "k")
            draw.line(update.format(reduced.text))
        draw.store(draw.grow(Term("acc", reduced.axes, combine(initial, reduced.value)), 1))


def serial_scan(draw: Drawing) -> None:
    """A scan that a serial loop carries from tile to tile, and stores as it goes."""
    draw.size("m", 20)
    draw.size("k", 300)
    reverse, is_sum = draw.chance(0.3), draw.chance(0.5)
    with draw.loop("parallel", "m"):
        draw.line(f"carry = peak = wl.zeros((m,), wl.{draw.dtype})")
        with draw.loop("serial", "k", reverse=reverse):
            part = draw.named("part", draw.tree("mk"))
            if is_sum:
                running = _scanned(draw, part, "k", reverse)
                draw.store(replace(running, text=f"(carry + {running.text})"))
                draw.line(f"carry += {reduced_along(draw, 'sum', part, 'k').text}")
                return
            running = _peaks(draw, part, "k", reverse)
            draw.store(replace(running, text=f"wl.maximum(peak, carry + {running.text})"))
            combine = f"lambda f, g: {_PEAK}(g, f)" if reverse else _PEAK
            total = f"wl.reduce({combine}, {_pairs(part)}, k, (0, 0))"
            draw.line(f"carry, peak = {_PEAK}((carry, peak), {total})")


def _operand_dtype(draw: Drawing, *others: str) -> str:
    """A 16-bit float or one of the others. For the fastest path, float32 is read as tf32."""
    if draw.chance(0.6):
        draw.fast = draw.tidy = True
    dtype = draw.pick(
        "bfloat16", "float16", *(x for x in others if x != "float64" or not draw.fast)
    )
    draw.dtype = {"int8": "int32", "float64": "float64"}.get(dtype, "float32")
    return dtype


def _operand(draw: Drawing, name: str, axes: str, dtype: str) -> Term:
    """An operand of a dot: straight from memory, or after a prologue."""
    if draw.chance(0.75):
        return draw.named(name, draw.load(axes, dtype))
    return draw.named(name, draw.converted(draw.tree(axes, 1), dtype))


def _dot(draw: Drawing, left: Term, right: Term, axis: str) -> Term:
    def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        dimensions = list(range(a.ndim))
        kept = [dimension for dimension in dimensions if dimension != along(axis)]
        return np.expand_dims(np.einsum(a, dimensions, b, dimensions, kept), along(axis))

    draw.expect_exact(product(np.abs(left.value), np.abs(right.value)))
    rounds = draw.fast and max(np.abs(x.value).max() for x in (left, right)) <= 2**11
    text = f"wl.dot({left.text}, {right.text}, {axis}, {'tf32' if rounds else 'full'!r})"
    return Term(text, (left.axes | right.axes) - {axis}, product(left.value, right.value))


def serial_dot(draw: Drawing) -> None:
    """A matrix product, perhaps batched, whose left tile may feed a sum as well."""
    dtype = _operand_dtype(draw, "float32", "float32", "int8", "float64")
    batch = draw.pick("", "", "b")
    draw.size("b", 2)
    for axis, most in (("m", 200), ("n", 136), ("k", 264)):
        draw.size(axis, most)
    also_sums = draw.chance(0.3)
    with draw.loop("parallel", batch + "mn"):
        draw.line(f"acc = wl.zeros({spelled(batch + 'mn')}, wl.{draw.dtype})")
        if also_sums:
            draw.line(f"total = wl.zeros({spelled(batch + 'm')}, wl.{draw.dtype})")
        with draw.loop("serial", "k"):
            left = _operand(draw, "left", batch + "mk", dtype)
            right = _operand(draw, "right", draw.pick(batch, "") + "kn", dtype)
            product, total = (
                _dot(draw, left, right, "k"),
                reduced_along(draw, "sum", draw.converted(left), "k"),
            )
            lines = [f"acc += {product.text}"] + [f"total += {total.text}"] * also_sums
            for line in draw.random.sample(lines, len(lines)):
                draw.line(line)
        result = replace(product, text="acc")
        if also_sums:
            result = draw.join(result, replace(total, text="total"))
        draw.store(draw.grow(result, 2))


def whole_dot(draw: Drawing) -> None:
    """A product over a whole axis, with no loop around it."""
    dtype = _operand_dtype(draw, "float32", "int8", "float64")
    for axis, most in (("m", 136), ("n", 72), ("k", 64)):
        draw.size(axis, most)
    draw.whole("k")
    with draw.loop("parallel", "mn"):
        left, right = _operand(draw, "left", "mk", dtype), _operand(draw, "right", "kn", dtype)
        draw.store(draw.grow(_dot(draw, left, right, "k"), 1))


def chained_dots(draw: Drawing) -> None:
    """As in attention, one product is an operand of the next, and may be masked by position."""
    dtype = _operand_dtype(draw, "float32")
    for axis, most in (("m", 136), ("n", 136), ("k", 64), ("e", 64)):
        draw.size(axis, most)
    draw.whole("k")
    draw.whole("e")
    with draw.loop("parallel", "m"):
        draw.line("acc = wl.zeros((m, e), wl.float32)")
        with draw.loop("serial", "n"):
            scores = _dot(draw, draw.load("mk", dtype), draw.load("nk", dtype), "k")
            scores = draw.combine("wl.minimum({} + 1, 9)", lambda s: np.minimum(s + 1, 9), scores)
            if draw.chance(0.5):
                pattern = "wl.where(wl.index({}) <= wl.index({}), {}, 0)"
                operands = draw.position("n"), draw.position("m"), scores
                scores = draw.combine(pattern, lambda n, m, s: np.where(n <= m, s, 0), *operands)
            weights = draw.named("weights", draw.converted(scores, dtype))
            product = _dot(draw, weights, draw.load("ne", dtype), "n")
            draw.line(f"acc += {product.text}")
        draw.store(draw.grow(replace(product, text="acc"), 1))


def atomics(draw: Drawing) -> None:
    """Updates at repeated indices, or of a tile that was first reduced along a parallel axis."""
    axes = parallel_axes(draw, 1024)
    is_integer = DTYPES[draw.dtype].is_integer
    function = draw.pick("add", "max", "min") if is_integer else "add"
    with draw.loop("parallel", axes):
        term = draw.tree(axes)
        draw.expect_exact(np.abs(term.value).sum())
        if len(axes) > 1 and draw.chance(0.5):
            axis = draw.pick(*axes)
            term = reduced_along(draw, function.replace("add", "sum"), term, axis)
            order = draw.shuffled(term.axes)
            indices = [draw.position(axis) for axis in order]
            name, contents = draw.spanning("out", order, draw.dtype)
        else:
            bins = draw.pick(1, 5, 40)
            indices = [draw.plain(axes, "int32", (-1, bins))]
            name, contents = draw.tensor("out", [bins], draw.dtype)
        if function != "add":
            term = draw.combine("({} + 77)", lambda x: x + 77, term)
        places, inside = located(indices, contents.shape)
        where = ""
        if draw.chance(0.3):
            mask = draw.condition(term.axes)
            inside, where = inside & (mask.value != 0), f", where={mask.text}"
        texts = spelled(index.text for index in indices)
        draw.line(f"wl.atomic_{function}({name}, {texts}, {term.text}{where})")
    update = {"add": np.add, "max": np.maximum, "min": np.minimum}[function]
    update.at(contents, tuple(place[inside] for place in places), term.value[inside])
    draw.expected[name] = contents


def control_flow(draw: Drawing) -> None:
    """`if`, `range` and `while` on scalars that differ from one iteration of a grid to the next."""
    draw.size("g", 6)
    draw.size("m", 200)
    with draw.block("for g in wl.grid($g)"), draw.loop("parallel", "m"):
        term = draw.named("t", draw.tree("gm", 1))
        for step in range(draw.pick(1, 2)):
            count = draw.named(f"steps{step}", draw.plain("g", "int32", (0, 4)))
            value = draw.pick(_branch, _counted, _halving)(draw, term, count)
            draw.expect_exact(value)
            term = replace(term, value=value)
        draw.store(term)


def _branch(draw: Drawing, term: Term, count: Term) -> np.ndarray:
    with draw.block(f"if {count.text} > 1"):
        taken = draw.named("t", draw.join(term, draw.leaf("gm")))
    otherwise = term
    if draw.chance(0.5):
        with draw.block("else"):
            otherwise = draw.named("t", draw.join(term, draw.leaf("m")))
    return np.where(count.value > 1, taken.value, otherwise.value)


def _counted(draw: Drawing, term: Term, count: Term) -> np.ndarray:
    with draw.block(f"for step in range({count.text})"):
        added = draw.leaf(draw.pick("m", "gm"))
        draw.line(f"t = t + {added.text} * step.astype(wl.{draw.dtype})")
    return term.value + added.value * count.value * (count.value - 1) / 2


def _halving(draw: Drawing, term: Term, count: Term) -> np.ndarray:
    with draw.block(f"while {count.text} > 0"):
        draw.line("t = t * 2")
        draw.line(f"{count.text} = {count.text} // 2")
    return term.value * 2 ** np.ceil(np.log2(count.value + 1))


def two_loops(draw: Drawing) -> None:
    """A temporary between two loops. They can fuse only if the second reads the same position."""
    axes = parallel_axes(draw, 2048)
    order = draw.shuffled(axes)
    indices = [draw.position(axis) for axis in order]
    contents = np.full([draw.sizes[axis] for axis in order], 5.0)
    filled = draw.chance(0.3)
    shape = spelled(f"${axis}" for axis in order)
    draw.line(f"between = wl.temporary({shape}, wl.{draw.dtype}{', fill=5' * filled})")
    with draw.loop("parallel", axes):
        draw.write("between", contents, indices, draw.tree(axes), masked=filled)
    del draw.expected["between"]
    with draw.loop("parallel", "".join(draw.shuffled(axes))):
        if draw.chance(0.4):
            indices[-1], _ = draw.index(order[-1])
        draw.store(draw.grow(draw.read("between", contents, indices), 2))


def in_place(draw: Drawing) -> None:
    """The output is an input too: under the same name, or as another argument."""
    draw.size("m", 40)
    draw.size("k", 200)
    is_whole = draw.chance(0.5)
    order = draw.shuffled("mk")
    name, contents = draw.preset([draw.sizes[axis] for axis in order])
    source = draw.pick(name, "same")
    draw.arguments[source] = draw.arguments[name]
    seen = contents if source == name else contents.copy()  # An input is read as it was.
    indices = [draw.position(axis) for axis in order]
    if is_whole:
        draw.whole("k")
    with draw.loop("parallel", "m" if is_whole else "mk"):
        for _ in range(draw.pick(1, 2)):
            term = draw.read(source, seen, indices)
            if is_whole:
                term = draw.join(term, reduced_along(draw, draw.pick("sum", "max"), term, "k"))
            draw.write(name, contents, indices, draw.join(term, draw.tree(draw.some("mk"), 1)))
