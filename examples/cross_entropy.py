"""Cross-entropy over a large vocabulary: a tile can be an index.

`logits[m, labels[m]]` picks one logit from each row. The rest is written as if a row were short:
where 128k classes are too many for a block, the compiler spreads the row over a cluster or reads
it again.
"""

import numpy as np
from numpy.typing import DTypeLike

import warploom as wl
from warploom.kernels.samples import Host, normal, widened


@wl.kernel
def cross_entropy(logits: wl.Tensor, labels: wl.Tensor, loss: wl.Tensor) -> None:
    n = wl.whole(logits.shape[1])
    for m in wl.parallel(logits.shape[0]):
        row = logits[m, n].astype(wl.float32)
        top = wl.max(row, n)
        loss[m] = top - logits[m, labels[m]] + wl.log(wl.sum(wl.exp(row - top), n))


@cross_entropy.inputs
def inputs(dtype: DTypeLike, m: int = 4, n: int = 131_072) -> tuple[Host, ...]:
    labels = np.random.default_rng(0).integers(n, size=m)
    return *normal(dtype, (m, n)), labels, np.zeros(m, np.float32)


@cross_entropy.reference
def reference(logits: Host, labels: Host, loss: Host) -> Host:
    (logits,) = widened(logits)
    return np.asarray(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels])
