"""Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC 2011)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

WORDS = 4
"""The uint32 words of a counter, and of the block that it gives."""

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

Word = Any
"""A uint32 that has `+` and `^`: an array, or a value of a program."""


def block(
    counter: Sequence[Word], key: Sequence[Word], multiply: Callable[[Word, int], Sequence[Word]]
) -> list[Word]:
    """The random words for a counter and a key, lowest first, as are `multiply`'s two."""
    a, b, c, d = counter
    for number in range(_ROUNDS):
        first, second = (x + number * step % 2**32 for x, step in zip(key, _KEY_STEPS, strict=True))
        (a_low, a_high), (c_low, c_high) = map(multiply, (a, c), _MULTIPLIERS)
        a, b, c, d = c_high ^ b ^ first, c_low, a_high ^ d ^ second, a_low
    return [a, b, c, d]


def multiply(word: NDArray[Any], factor: int) -> list[NDArray[Any]]:
    return _halves(word.astype(np.uint64) * np.uint64(factor))


def random_bits(seed: NDArray[Any], index: NDArray[Any]) -> NDArray[Any]:
    """Word `index % 4` of the block for the counter `index // 4`."""
    with np.errstate(over="ignore"):
        words = block([*_halves(index >> 2), np.uint32(0), np.uint32(0)], _halves(seed), multiply)
    return np.asarray(np.choose((index & 3).astype(np.intp), words))


def _halves(number: NDArray[Any]) -> list[NDArray[Any]]:
    return [number.astype(np.uint32), (number >> 32).astype(np.uint32)]
