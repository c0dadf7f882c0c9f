"""The manifest: one call of a compiled kernel, written out for a program that has no Python."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from string import Formatter
from typing import Any

import numpy as np

from warploom.codegen import Resources
from warploom.ir import host, ops
from warploom.jit.arguments import Call
from warploom.jit.compiled import Compiled
from warploom.jit.facts import VECTOR_BYTES
from warploom.runtime.copies import _regions
from warploom.runtime.cuda import _map_strides
from warploom.targets import Target, limits

FORMAT_VERSION = 2
"""Version 2 adds float32 and im2col tensor maps. A call with neither is written as version 1."""

Record = dict[str, Any]


def manifest(built: Compiled, arguments: Sequence[Any], binary: str) -> str:
    """The JSON for the call that `built` was compiled for. `binary` names the code's file."""
    code = built._code
    call = Call(built._source.parameters, built._bind(arguments, {}), specs=True)
    work, kernels = (
        host.run(code.program, call.host_values, code.launches),
        code.kernels(code.target),
    )
    memory = _Memory(call, work, built.outputs)
    maps = {tensor_map: number for number, tensor_map in enumerate(work.tensor_maps)}

    def parameter(given: host.Parameter) -> Record:
        if isinstance(given, host.Tensor):
            return memory.places[given.buffer]
        return {"tensor_map": maps[given]} if isinstance(given, host.TensorMap) else _scalar(given)

    document = {
        "version": FORMAT_VERSION if any(each.typed or each.im2col for each in maps) else 1,
        "kernel": code.program.name,
        "target": code.target.name,
        "binary": binary,
        "arguments": [_argument(call, name, kind, memory) for name, kind, _ in call.parameters],
        "buffers": memory.buffers,
        "tensor_maps": [memory.places[each.tensor.buffer] | _tensor_map(each) for each in maps],
        "launches": [
            _launch(each, kernels[each.op], code.target)
            | {"parameters": list(map(parameter, each.parameters))}
            for each in work.launches
        ],
        "logs": [
            {
                "buffer": memory.places[log.buffer]["buffer"],
                "kind": messages[0].kind,
                "columns": log.shape[1],
                "messages": list(map(_message, messages)),
            }
            for log, messages in work.logs.items()
        ],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


class _Memory:
    """The buffers of a call, and where each tensor lies. Tensors that overlap share a buffer."""

    def __init__(self, call: Call, work: host.Work, outputs: Sequence[str]) -> None:
        names, views = list(call.views), list(call.views.values())
        self.buffers: list[Record] = []
        self.places: dict[int, Record] = {}
        """By `host.Tensor.buffer`, which numbers the tensor arguments and then the temporaries."""
        regions = {number: region for region in _regions(views) for number in region.members}
        for number in range(len(views)):
            if number in self.places:
                continue
            members, start, stop = [number], 0, 0
            if region := regions.get(number):
                members, stop = sorted(region.members), region.stop
                start = region.start - region.start % VECTOR_BYTES
            held = [names[member] for member in members]
            offsets = {member: views[member].address - start for member in members}
            self._add(stop - start, offsets, held, written=any(x in outputs for x in held))
        for number, size in enumerate(work.temporaries):
            self._add(
                size, {len(views) + number: 0}, [], written=True, zeroed=number in work.zeroed
            )

    def _add(
        self,
        size: int,
        offsets: dict[int, int],
        held: list[str],
        written: bool,
        zeroed: bool = False,
    ) -> None:
        for tensor, offset in offsets.items():
            self.places[tensor] = {"buffer": len(self.buffers), "offset": offset}
        self.buffers.append(
            {"bytes": size, "arguments": held, "written": written, "zeroed": zeroed}
        )


def _argument(call: Call, name: str, kind: str, memory: _Memory) -> Record:
    value = call.values[name]
    if kind != "tensor":
        return {"name": name, "kind": kind, "value": _shown(value)}
    layout = {"dtype": value.dtype.name, "shape": value.shape, "strides": value.strides}
    return {"name": name, "kind": kind} | layout | memory.places[list(call.views).index(name)]


def _tensor_map(tensor_map: host.TensorMap) -> Record:
    tensor, im2col = tensor_map.tensor, tensor_map.im2col
    record: Record = {
        "element_bytes": tensor.dtype.bytes,
        "sizes": [tensor.shape[dimension] for dimension in tensor_map.dimensions],
        "stride_bytes": _map_strides(tensor_map),
        "box": tensor_map.box,
        "swizzle_bytes": tensor_map.swizzle,
    }
    if im2col:
        record["im2col"] = {"lower": im2col[::3], "upper": im2col[1::3], "strides": im2col[2::3]}
    return record | ({"float32": True} if tensor_map.typed else {})


def _launch(launch: host.Launch, kernel: Resources, target: Target) -> Record:
    op, grid, _ = launch
    return {
        "entry": kernel.name,
        "blocks": limits.blocks_to_start(op, target, grid, resident=grid + op.cluster),
        "threads": kernel.threads,
        "shared_bytes": op.shared_bytes,
        "cluster": op.cluster,
        "persistent": op.persistent,
        "levelled": op.levelled,
        "early": op.early,
        "cooperative": op.cooperative,
    }


def _message(message: ops.Message) -> Record:
    pieces: list[str | Record] = []
    dtypes = iter(message.dtypes)
    for text, field, style, _ in Formatter().parse(message.template):
        pieces += [text] if text else []
        if field is not None:
            pieces.append({"dtype": next(dtypes).name, "format": style})
    return {"location": str(message.location), "pieces": pieces}


def _scalar(scalar: host.Scalar) -> Record:
    data = np.array(scalar.number, scalar.dtype.numpy).tobytes()
    return {"dtype": scalar.dtype.name, "value": _shown(scalar.number), "hex": data.hex()}


def _shown(value: object) -> object:
    """A number, a string or None as it is, and whatever JSON lacks by its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return getattr(value, "__name__", None) or str(value)
