"""Checks a derived kernel against central differences of its forward kernel."""

import numpy as np

from warploom import emulator
from warploom.ir.verifier import verify
from warploom.jit.gradients import training_pair


def on_tiles(kernel, *args, tile=4, **kwargs):
    """Run the traced program, which is many times as quick as compiling it."""
    program = kernel.trace(*args, **kwargs)[0].traced.program
    verify(program)
    given = {x.name: x.default for x in kernel.parameters} | by_name(kernel, args) | kwargs
    emulator.run(program, [given[value.hint] for value in program.body.arguments], tile=tile)


def compiled(kernel, *args, **kwargs):
    kernel(*args, **kwargs)


def by_name(kernel, args):
    return dict(zip((x.name for x in kernel.parameters), args, strict=False))


def check(kernel, names, *args, run=on_tiles, step=1e-6, tolerance=1e-5, saves=False, **options):
    random = np.random.default_rng(7)
    given = by_name(kernel, args)
    outputs = [x for x in kernel.trace(*args)[0].outputs if given[x].dtype.kind == "f"]
    weights = {x: random.normal(size=given[x].shape).astype(given[x].dtype) for x in outputs}

    def after(forward, changes, *more, run=on_tiles):
        values = {x: y.copy() if isinstance(y, np.ndarray) else y for x, y in given.items()}
        for name, change in changes.items():
            values[name] += change
        run(forward, *values.values(), *more)
        return values

    def loss(changes):
        values = after(kernel, changes)
        return sum((values[x].astype(np.float64) * weights[x]).sum() for x in outputs)

    forward, backward, saved = kernel, kernel.grad(*names, **options), []
    if saves:
        forward, backward = pair = training_pair(kernel, names, **options)
        statistics = pair.saving(*args).statistics
        saved = [np.full(x.shape(given), np.nan, x.dtype.numpy) for x in statistics]
    values = after(forward, {}, *saved, run=run)
    gradients = {x: np.full_like(given[x], np.nan) for x in names}
    gradients |= {x: y.copy() for x, y in weights.items()}
    run(backward, *values.values(), *saved, **{f"grad_{x}": y for x, y in gradients.items()})
    for name in names:
        way = random.normal(size=given[name].shape)
        expected = (loss({name: step * way}) - loss({name: -step * way})) / (2 * step)
        terms = gradients[name] * way
        assert abs(terms.sum() - expected) <= tolerance * np.linalg.norm(terms), name
    return gradients
