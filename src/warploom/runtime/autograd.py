"""What autograd lets a kernel write, and what it is told of a call that has no derivative.

The outputs of such a call get a node that raises. A forward pass so runs as ever, and no gradient
quietly leaves the kernel out. This module is imported only by one who holds a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from warploom.errors import ArgumentError
from warploom.runtime.writes import Writes

Tensors = Mapping[int, torch.Tensor]
"""A call's tensors, by their numbers among its arrays."""


_UNSEEN = "only a call of a kernel on PyTorch's tensors alone has one"


def prepare(writes: Writes, tensors: Tensors, why: str = _UNSEEN) -> Callable[[], None] | None:
    """Refuse a call that could not be recorded. Give what records it after the launch, if any."""
    refuse_tangents(writes, tensors)
    outputs = [x for x in writes.written if x in tensors and tensors[x].is_floating_point()]
    if not (outputs and torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())):
        return None
    for number in outputs:
        refuse_unrecordable(writes, number, tensors[number])
    return partial(_record, writes, tensors, outputs, why)


def refuse_tangents(writes: Writes, tensors: Tensors) -> None:
    for number, tensor in tensors.items() if forward_ad._current_level >= 0 else ():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise ArgumentError(
                f"{writes.kernel} has no forward-mode derivative, but {writes.names[number]} has "
                "a tangent",
                hint="detach it, or use reverse mode",
            )


def refuse_unrecordable(writes: Writes, number: int, output: torch.Tensor) -> None:
    base = _base(output)
    owner = base if base.requires_grad else output
    if owner.requires_grad and owner.is_leaf:
        what = "is, or is a view of, a leaf that requires grad"
    elif base.is_inference():
        what = "is an inference tensor, while another argument requires grad"
    else:
        return
    problem = f"{writes.kernel} writes to {writes.names[number]}, which {what}"
    raise ArgumentError(problem, hint="call it under torch.no_grad()")


def usable(tensor: torch.Tensor, written: bool = False) -> torch.Tensor:
    """A tensor, or an equal view of its base if autograd would refuse to read or write its own."""
    core, base = torch._C._autograd, tensor._base
    if base is None or core._get_creation_meta(tensor) == core.CreationMeta.DEFAULT:
        return tensor
    if tensor.output_nr == 0:
        _keep_usable(tensor, written)
    if (written or _is_stale(tensor)) and tensor.dtype == base.dtype:
        return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return tensor


def _record(writes: Writes, tensors: Tensors, outputs: Sequence[int], why: str) -> None:
    """Make a gradient raise if it reaches the outputs.

    The mark goes on a view's base, since PyTorch lets only some views take a new history.
    """
    bases = {number: _base(tensor) for number, tensor in tensors.items()}
    written = {id(bases[number]): bases[number] for number in outputs}
    sources = {}
    for number, tensor in tensors.items():
        base = bases[number]
        if base is not tensor and tensor.output_nr == 0:
            _keep_usable(tensor, id(base) in written)
        if tensor.requires_grad and not (number in writes.replaced and fills(tensor, base)):
            source = base if id(base) in written or _is_stale(tensor) else tensor
            sources[id(source)] = source
    for key, base in written.items():
        others = [source for source in sources.values() if source is not base]
        node = base.grad_fn
        marked = isinstance(node, _Underived._backward_cls)
        if node is not None and key not in sources and (others or marked):
            base.detach_()  # Or a buffer that is used again would keep every earlier graph alive.
        elif marked and _follows(node, others):
            continue
        _Underived.apply((writes.kernel, why), base, *others)


def fills(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether an output has all the elements of its base."""
    if view is base:
        return True
    same = view.numel() == base.numel() and view.storage_offset() == base.storage_offset()
    return bool(same and view.dtype == base.dtype and view.is_contiguous() and base.is_contiguous())


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _keep_usable(view: torch.Tensor, written: bool) -> None:
    """Autograd refuses a view from `chunk`, or from under `no_grad`, once its base has changed."""
    core = torch._C._autograd
    if written or core._get_creation_meta(view) == core.CreationMeta.MULTI_OUTPUT_NODE:
        core._set_creation_meta(view, core.CreationMeta.DEFAULT)


def _is_stale(view: torch.Tensor) -> bool:
    """Whether autograd has lost a view's history, which its base still has."""
    try:
        _ = view.grad_fn
    except RuntimeError:
        return True
    return False


def _follows(node: Any, sources: Sequence[torch.Tensor]) -> bool:
    """Whether a node has an edge to each of some tensors already."""
    edges = node.next_functions
    return all(torch.autograd.graph.get_gradient_edge(x)[:2] in edges for x in sources)


def refusal(kernel: str, why: str) -> ArgumentError:
    return ArgumentError(
        f"a gradient reached what {kernel} wrote, but it has no derivative: {why}",
        hint="" if "hint: " in why else "detach its arguments, or give custom_op a backward kernel",
    )


class _Underived(torch.autograd.Function):  # type: ignore[misc]
    """Says that a tensor was changed in place, by some function of itself and the sources."""

    @staticmethod
    def forward(ctx: Any, cause: tuple[str, str], written: torch.Tensor, *sources: Any) -> Any:
        ctx.cause = cause
        ctx.mark_dirty(written)
        ctx.set_materialize_grads(False)
        return written

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if gradients[0] is not None:
            raise refusal(*ctx.cause)
        return (None,) * len(ctx.needs_input_grad)
