"""`warploom::launch`, the operator by which any kernel enters a graph.

Its first argument is JSON, which names the kernel and says where each of its arguments is.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensor

from warploom.ir.dtypes import DTYPES, DType
from warploom.jit.arguments import exact_key
from warploom.jit.dispatch import Dispatcher
from warploom.jit.gradients import training_pair
from warploom.jit.kernels import Kernel
from warploom.runtime import labels
from warploom.runtime.dynamo import untraced

Part = Literal["whole", "forward", "backward"]

LIBRARY = torch.library.Library("warploom", "FRAGMENT")
_SCHEMA = "(str call, Tensor[] read, Tensor(a!)[] written, SymInt[] ints) -> ()"
LIBRARY.define(f"launch{_SCHEMA}", tags=[torch.Tag.pt2_compliant_tag])
# A CUDA graph would replay the floats that it was captured with.
LIBRARY.define(
    f"launch.varying{_SCHEMA}", tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]
)
# A kernel that only prints or asserts would be dropped as dead code.
LIBRARY.define(
    f"launch.reporting{_SCHEMA.replace('(a!)', '')}",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe],
)
_LAUNCH = torch.ops.warploom.launch
OVERLOADS = _LAUNCH.default, _LAUNCH.varying, _LAUNCH.reporting
torch.library._register_effectful_op(_LAUNCH.reporting, EffectType.ORDERED, lib=LIBRARY)
_PROCESS = secrets.token_hex(8)


@dataclass
class Piece:
    """A kernel, or one half of its training pair for the gradients of some parameters."""

    kernel: Dispatcher
    part: Part = "whole"
    wanted: tuple[str, ...] = ()
    _halves: dict[bool, Dispatcher] = field(default_factory=dict)

    def current(self) -> Dispatcher:
        """The kernel to call now, as PyTorch may have been asked for deterministic results."""
        if self.part == "whole":
            return self.kernel
        if (deterministic := torch._C._get_deterministic_algorithms()) not in self._halves:
            assert isinstance(self.kernel, Kernel)
            pair = training_pair(self.kernel, self.wanted, deterministic)
            self._halves[deterministic] = getattr(pair, self.part)
        return self._halves[deterministic]


def launch(piece: Piece, args: Sequence[Any], writes: Collection[int]) -> None:
    """Call a kernel through the operator. `writes` has the places of the arguments it writes."""
    read, written, ints, slots = (list[Any]() for _ in range(4))
    parameters = piece.current()._source.parameters
    for place, (parameter, value) in enumerate(zip(parameters, args, strict=True)):
        if isinstance(value, torch.Tensor):
            slot = "written" if place in writes else "read"
            (written if place in writes else read).append(value)
        elif parameter.kind == "int":
            slot = "int"
            ints.append(value if isinstance(value, torch.SymInt) else int(value))
        elif isinstance(value, torch.SymFloat | torch.SymInt):
            # torch.compile keeps a float variable only if it does nothing but meet tensors.
            slot = "float"
            read.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
        else:
            slot = encoded(float(value) if parameter.kind == "float" else value)
        slots.append(slot)
    labels.kept(piece.kernel._label)
    fields = [piece.kernel._label, piece.part, piece.wanted, slots]
    # An exported graph may be saved, and run where a passing label means something else.
    is_passing = torch.compiler.is_exporting() and not labels.is_lasting(json.dumps(fields))
    call = json.dumps([*fields, _PROCESS if is_passing else "", []])
    overload = _LAUNCH.varying if "float" in slots else _LAUNCH.default
    (overload if written else _LAUNCH.reporting)(*rebased(call, read, written, ints))


def is_graph_view(value: object) -> bool:
    """Whether a value is a view of another tensor, in a graph that is being functionalised."""
    return isinstance(value, FunctionalTensor) and get_base(value) is not None


def rebased(call: str, read: list[Any], written: list[Any], ints: list[Any]) -> tuple[Any, ...]:
    """The operator's arguments, with bases for the views that it writes, which it makes itself.

    Inductor would count a base's own offset twice, and write outside it.
    """
    if not any(map(is_graph_view, written)):
        return call, read, written, ints
    fields, written, ints = json.loads(call), written.copy(), ints.copy()
    for number, view in enumerate(written):
        if is_graph_view(view) and (base := get_base(view)).dtype == view.dtype:
            fields[-1].append((number, view.ndim))
            ints += view.storage_offset() - base.storage_offset(), *view.shape, *view.stride()
            written[number] = base
    return json.dumps(fields), read, written, ints


def encoded(constant: object) -> Any:
    """A constant as JSON has it."""
    if constant is None or type(constant) in (bool, int, float):
        return constant
    if type(constant) is tuple:
        return [*map(encoded, constant)]
    if type(constant) is str:
        return {"text": constant}
    if isinstance(constant, DType):
        return {"dtype": constant.name}
    if isinstance(constant, tuple) and hasattr(constant, "_make"):
        return {"class": encoded(type(constant)), "fields": encoded(tuple(constant))}
    return {"label": labels.label_of_constant(constant, exact_key(constant))}


def _decoded(slot: Any) -> Any:
    match slot:
        case list():
            return tuple(map(_decoded, slot))
        case {"text": text}:
            return text
        case {"dtype": name}:
            return DTYPES[name]
        case {"class": kind, "fields": fields}:
            return _decoded(kind)._make(_decoded(fields))
        case {"label": label}:
            return labels.kept(label)
    return slot


@cache
def _parsed(call: str) -> tuple[Piece, list[Any], list[int], list[int], list[list[int]]]:
    """The piece, its constants, the places of the arguments and of the floats, and the views."""
    label, part, wanted, slots, process, views = json.loads(call)
    if process not in ("", _PROCESS):
        raise labels.absent(label)
    kinds = ("read", "float"), ("written",), ("int",)
    places = [place for kind in kinds for place, slot in enumerate(slots) if slot in kind]
    floats = [place for place, slot in enumerate(slots) if slot == "float"]
    piece = Piece(labels.kept(label), part, tuple(wanted))
    return piece, [*map(_decoded, slots)], places, floats, views[::-1]


def unpacked(call: str, *lists: list[Any]) -> tuple[Piece, list[Any]]:
    """What `launch` was given."""
    piece, constants, places, floats, views = _parsed(call)
    args, given = constants.copy(), lists[0] + lists[1] + lists[2]
    for number, rank in views:
        offset, *layout = given[-1 - 2 * rank :]
        del given[-1 - 2 * rank :]
        base = lists[1][number]
        view = base.as_strided(layout[:rank], layout[rank:], base.storage_offset() + offset)
        given[len(lists[0]) + number] = view
    for place, value in zip(places, given, strict=True):
        args[place] = value
    for place in floats:
        args[place] = args[place].item()
    return piece, args


@untraced
def _run(call: str, *lists: list[Any]) -> None:
    piece, args = unpacked(call, *lists)
    piece.current()(*args)


for _overload in OVERLOADS:
    LIBRARY.impl(_overload, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(_overload, lambda *arguments: None, lib=LIBRARY)
