"""One token of a Llama as one kernel, from its embedding to the draw of the next token.

`generate.py` runs it. All that changes from step to step is in tensors, so every call is the same.
"""

import warploom as wl

UNKNOWN = -1
"""Stands in `tokens` for one that is yet to be drawn."""


def normalised(x: wl.Tensor, gain: wl.Tile, d: wl.Axis, eps: float) -> wl.Tile:
    row = x[d]
    return row * wl.rsqrt(wl.sum(row * row, d) / x.shape[0] + eps) * gain


def attend(
    q: wl.Tile,
    g: wl.Axis,
    e: wl.Axis,
    keys: wl.Tensor,
    values: wl.Tensor,
    head: tuple[int, int],
    length: wl.Tile,
) -> wl.Tile:
    """An online softmax for the queries `g`, over the first `length` keys of one head."""
    top, total, mixed = wl.full((g,), -wl.inf, wl.float32), wl.zeros((g,)), wl.zeros((g, e))
    for n in wl.serial(length):
        score = wl.dot(q.astype(keys.dtype), keys[*head, n, e], e) / wl.sqrt(keys.shape[3])
        new_top = wl.maximum(top, wl.max(score, n))
        share, shrink = wl.exp(score - new_top), wl.exp(top - new_top)
        total = total * shrink + wl.sum(share, n)
        mixed = mixed * shrink + wl.dot(share.astype(values.dtype), values[*head, n, e], n)
        top = new_top
    return mixed / total


def gumbel(seed: int, index: wl.Tile) -> wl.Tile:
    """With this noise added, the greatest of some logits is a draw from their softmax."""
    return -wl.log(-wl.log(wl.maximum(wl.random(seed, index), 2**-25)))


@wl.kernel
def llama_step(
    tokens: wl.Tensor,  # The text
    position: wl.Tensor,  # Which of its tokens this step reads
    keys: wl.Tensor,  # (layer, head, position, size), as are the values
    values: wl.Tensor,
    logits: wl.Tensor,
    embedding: wl.Tensor,
    cos: wl.Tensor,  # RoPE's tables: (position, size)
    sin: wl.Tensor,
    attention_gain: wl.Tensor,  # Each layer has one of these, and of the next seven
    qkv_w: wl.Tensor,
    qkv_bias: wl.Tensor | None,
    out_w: wl.Tensor,
    mlp_gain: wl.Tensor,
    gate_w: wl.Tensor,
    up_w: wl.Tensor,
    down_w: wl.Tensor,
    head_gain: wl.Tensor,
    head_w: wl.Tensor,
    eps: float,
    temperature: float,
    seed: int,
) -> None:
    (vocabulary, width), hidden = embedding.shape, gate_w.shape[1]
    layers, kv_heads, _, size = keys.shape
    heads = out_w.shape[2] // size
    group = heads // kv_heads
    d, f, a = wl.whole(width), wl.whole(hidden), wl.whole(out_w.shape[2])
    g, e = wl.whole(group), wl.whole(size)
    x, inner = wl.temporary((width,), wl.float32), wl.temporary((hidden,), wl.float32)
    qkv = wl.temporary((qkv_w.shape[1],), wl.float32)
    mixed = wl.temporary((out_w.shape[2],), wl.float32)
    now = position[()]

    def rotated(head: wl.Tile) -> wl.Tile:
        at, half = head * size + e, size // 2
        partner = wl.where(e < half, -qkv[at + half], qkv[at - half])
        return qkv[at] * cos[now, e] + partner * sin[now, e]

    for i in wl.parallel(width):
        x[i] = embedding[tokens[now], i]

    for layer in range(layers):
        for r in wl.parallel(qkv_w.shape[1]):
            row = normalised(x, attention_gain[layer, d], d, eps)
            bias = 0 if qkv_bias is None else qkv_bias[layer, r]
            qkv[r] = wl.sum(qkv_w[layer, r, d] * row, d) + bias
        for h in wl.grid(kv_heads):
            keys[layer, h, now, e] = rotated(heads + h)
            values[layer, h, now, e] = qkv[(heads + kv_heads + h) * size + e]
            q = rotated(h * group + g)
            mixed[(h * group + g) * size + e] = attend(q, g, e, keys, values, (layer, h), now + 1)
        for o in wl.parallel(width):
            x[o] += wl.sum(out_w[layer, o, a] * mixed[a], a)
        for u in wl.parallel(hidden):
            row = normalised(x, mlp_gain[layer, d], d, eps)
            gate, up = wl.sum(gate_w[layer, u, d] * row, d), wl.sum(up_w[layer, u, d] * row, d)
            inner[u] = gate * wl.sigmoid(gate) * up
        for j in wl.parallel(width):
            x[j] += wl.sum(down_w[layer, j, f] * inner[f], f)

    for v in wl.parallel(vocabulary):
        logits[v] = wl.sum(head_w[v, d] * normalised(x, head_gain[d], d, eps), d)

    w = wl.whole(vocabulary)
    drawn = wl.argmax(logits[w] + temperature * gumbel(seed, now * vocabulary + w), w)
    wl.store(tokens, now + 1, drawn, where=tokens[now + 1] == UNKNOWN)
    position[()] = now + 1
