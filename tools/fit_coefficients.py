"""Writes `warploom/passes/lower/math/coefficients.py`. Run it from the repository's root.

Each polynomial minimises the greatest relative error of the function that it serves, by Lawson's
iteration: least squares, with more weight each time on the points that came out worst. The
coefficients are rounded one by one, and the rest are fitted again to make up for each rounding.
"""

from pathlib import Path

import mpmath as mp

mp.mp.dps = 80

OUTPUT = Path("src/warploom/passes/lower/math/coefficients.py")
POINTS, ITERATIONS = 100, 12
PRECISION = {32: 24, 64: 53}

ERF_SPLIT = {32: 0.4375, 64: 1.0}
ERF_END = {32: 4.0, 64: 6.0}
TANH_SPLIT = {32: 0.5625, 64: 0.625}
NORMAL_SHIFT, NORMAL_MIDDLE = 6, 4


def minimax(xs, ys, scales, powers):
    """The coefficients of these powers that make the greatest `scale * |p(x) - y|` least."""
    rows = [[scale * x**power for power in powers] for x, scale in zip(xs, scales, strict=True)]
    goals = [scale * y for y, scale in zip(ys, scales, strict=True)]
    columns, weights = list(zip(*rows, strict=True)), [mp.mpf(1)] * len(xs)
    for _ in range(ITERATIONS):
        weighted = [[w * x for w, x in zip(weights, column, strict=True)] for column in columns]
        normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in weighted])
        solution = list(mp.lu_solve(normal, [mp.fdot(a, goals) for a in weighted]))
        errors = [abs(mp.fdot(row, solution) - goal) for row, goal in zip(rows, goals, strict=True)]
        weights = [w * error / max(errors) for w, error in zip(weights, errors, strict=True)]
    return solution


def fit(function, scale, low, high, terms, bits):
    """A polynomial for `function`, lowest power first. An error at x counts `scale(x)` times."""
    angles = [mp.pi * (index + 0.5) / POINTS for index in range(POINTS)]
    xs = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    ys, scales, coefficients = list(map(function, xs)), list(map(scale, xs)), []
    for power in range(terms):
        best = minimax(xs, ys, scales, range(power, terms))[0]
        with mp.workprec(PRECISION[bits]):
            coefficients.append(float(+best))
        ys = [y - coefficients[-1] * x**power for x, y in zip(xs, ys, strict=True)]
    return coefficients


def odd(function, end, terms, bits):
    """p such that x * p(x * x) is an odd function."""

    def ratio(square):
        return function(mp.sqrt(square)) / mp.sqrt(square)

    return fit(ratio, lambda square: 1 / ratio(square), 0, end**2, terms, bits)


def erf_tail(terms, bits):
    """p such that 1 - 2 ** p(x) is erf."""
    low, high = ERF_SPLIT[bits], ERF_END[bits]
    return fit(
        lambda x: mp.log(mp.erfc(x), 2), lambda x: mp.erfc(x) / mp.erf(x), low, high, terms, bits
    )


def erfc_exponent(terms, absoluteness):
    """p such that 2 ** p(x) is erfc. The error that counts is absolute at 1, and relative at 0."""
    return fit(
        lambda x: mp.log(mp.erfc(x), 2),
        lambda x: mp.erfc(x) ** absoluteness,
        *(0, ERF_END[32], terms, 32),
    )


def normal_quantile(terms):
    """p such that x * p(log2(NORMAL_SHIFT - log2(1 - x * x)) - NORMAL_MIDDLE) is sqrt(2) erfinv."""

    def ratio(t):
        x = mp.sqrt(1 - 2 ** (NORMAL_SHIFT - 2 ** (t + NORMAL_MIDDLE)))
        return mp.sqrt(2) * mp.erfinv(x) / x

    # With 32 random bits, 1 - x * x is at least 2**-31.
    low, high = (mp.log(NORMAL_SHIFT + depth, 2) - NORMAL_MIDDLE for depth in (0, 31))
    return {32: fit(ratio, lambda t: 1 / ratio(t), low, high, terms, 32)}


def table(name, meaning, polynomials):
    lines = [f"{name} = {{"]
    for bits, coefficients in polynomials.items():
        lines += [f"    {bits}: (", *(f"        {c!r}," for c in coefficients), "    ),"]
    return "\n".join([*lines, "}", f'"""{meaning}"""'])


def main():
    erf_near = {bits: odd(mp.erf, ERF_SPLIT[bits], n, bits) for bits, n in ((32, 4), (64, 12))}
    erf_far = {bits: erf_tail(n, bits) for bits, n in ((32, 7), (64, 17))}
    # With nine terms or six, the polynomial keeps falling past the end, so it needs no limit there.
    erfc = {32: erfc_exponent(9, 1), 16: erfc_exponent(6, 0.5)}
    tanh = {bits: odd(mp.tanh, TANH_SPLIT[bits], n, bits) for bits, n in ((32, 5), (64, 12))}
    atan = {bits: odd(mp.atan, 1, n, bits) for bits, n in ((32, 9), (64, 21))}
    parts = [
        '"""Polynomials by the bits of a float, lowest power first.\n\n'
        'Written by tools/fit_coefficients.py: change that, not this.\n"""',
        f"ERF_SPLIT = {ERF_SPLIT}\nERF_END = {ERF_END}\nTANH_SPLIT = {TANH_SPLIT}\n"
        f"NORMAL_SHIFT, NORMAL_MIDDLE = {NORMAL_SHIFT}, {NORMAL_MIDDLE}",
        table("ERF_NEAR", "erf(x) is x * p(x * x) up to ERF_SPLIT.", erf_near),
        table("ERF_FAR", "erf(x) is 1 - 2 ** p(x) from there to ERF_END, and then 1.", erf_far),
        table("ERFC", "erfc(x) is 2 ** p(x) from 0 on, to a small absolute error.", erfc),
        table("TANH_NEAR", "tanh(x) is x * p(x * x) up to TANH_SPLIT.", tanh),
        table("ATAN", "atan(x) is x * p(x * x) up to 1.", atan),
        table(
            "NORMAL", "The normal quantile over x, as random.normal uses it.", normal_quantile(14)
        ),
    ]
    OUTPUT.write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
