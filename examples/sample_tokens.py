"""Top-k and top-p sampling: `wl.take` picks from a tile, as an index picks from a tensor.

Of the `k` likeliest tokens, it keeps the fewest whose probabilities add up to `p`, and draws one.
"""

import numpy as np
from dropout import uniform
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def sample_tokens(
    logits: wl.Tensor, seed: wl.Tensor, tokens: wl.Tensor, k: int, p: float, temperature: float
) -> None:
    n, rank = wl.whole(logits.shape[1]), wl.whole(k)
    for m in wl.parallel(logits.shape[0]):
        top, candidates = wl.topk(logits[m, n], n, rank)
        weights = wl.exp((top.astype(wl.float32) - wl.take(top, rank, 0)) / temperature)
        running = wl.cumsum(weights, rank)
        last = wl.sum(running < p * wl.take(running, rank, k - 1), rank)
        drawn = wl.random(seed[0], m) * wl.take(running, rank, last)
        tokens[m] = wl.take(candidates, rank, wl.sum(running < drawn, rank))


@sample_tokens.inputs
def inputs(dtype: DTypeLike, m: int = 2, n: int = 131_072, k: int = 50) -> tuple[Host | float, ...]:
    return *normal(dtype, (m, n)), np.array([7]), np.zeros(m, np.int64), k, 0.9, 0.7


@sample_tokens.reference
def reference(logits: Host, seed: Host, tokens: Host, k: int, p: float, temperature: float) -> Host:
    chosen = []
    for row, share in zip(widened(logits)[0], uniform(int(seed[0]), len(logits)), strict=True):
        candidates = np.argsort(-row, kind="stable")[:k]
        running = np.cumsum(np.exp((row[candidates] - row.max()) / temperature))
        kept = running[np.searchsorted(running, p * running[-1])]
        chosen.append(candidates[np.searchsorted(running, share * kept)])
    return np.array(chosen, np.int64)
