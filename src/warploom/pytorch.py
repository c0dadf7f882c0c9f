"""Kernels as PyTorch operators, which `torch.compile`, CUDA graphs and autograd can see."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any

from warploom.errors import ArgumentError
from warploom.jit import Kernel
from warploom.jit.arguments import bind
from warploom.jit.plans import PlanCache
from warploom.language import Parameter
from warploom.language.parameters import OptionalTensor
from warploom.runtime import frameworks, labels
from warploom.runtime.dynamo import traced_as, untraced
from warploom.runtime.writes import Writes

try:
    import torch
except ModuleNotFoundError as error:
    if error.name == "torch":
        error.msg = "warploom.pytorch needs PyTorch: run `pip install torch`"
    raise

from warploom.jit.pytorch import functional, recording
from warploom.jit.pytorch.by_hand import BackwardKernel
from warploom.jit.pytorch.derivatives import derive
from warploom.jit.pytorch.forms import Form, settled, share_memory
from warploom.jit.pytorch.operator import is_graph_view
from warploom.runtime import autograd

__all__ = ["custom_op"]

_NO_DEFAULT = inspect.Parameter.empty
_SCHEMA_TYPES = {"tensor": "Tensor", "int": "SymInt", "float": "float", "const": "Scalar"}


@untraced
def custom_op(
    name: str,
    kernel: Kernel,
    *,
    outputs: Mapping[str, Callable[..., torch.Tensor]] | None = None,
    mutates_args: str | Iterable[str] = (),
    backward: Kernel | None = None,
) -> torch.library.CustomOpDef:
    """Register a kernel as the operator `name`, such as `"mylib::softmax"`, and return that.

    Each tensor that the kernel writes is named in `outputs` or in `mutates_args`. The operator
    takes the kernel's parameters but for the outputs. It makes each of those with its function,
    whose own parameters name the arguments that it needs, and returns them:

        softmax = custom_op("mylib::softmax", kernel, outputs={"y": lambda x: torch.empty_like(x)})

    Its gradients are derived, unless there is a `backward`. That kernel's parameters are matched by
    name too: `x` is the forward kernel's `x`, and `grad_x` is its gradient. An output's is given,
    and an input's starts at zero and is written.
    """
    mutated = [mutates_args] if isinstance(mutates_args, str) else list(mutates_args)
    return _Definition(_Operator(name, kernel, outputs or {}, mutated, backward))


def _call_in_graph(self: _Definition, /, *args: Any, **kwargs: Any) -> Any:
    from warploom.jit.pytorch import compiling

    return compiling.call_function(self._label, args, kwargs, self._written, torch.clone)


class _Definition(torch.library.CustomOpDef):  # type: ignore[misc]
    """What the user registers with it takes the place of Warploom's own rules."""

    def __init__(self, operator: _Operator) -> None:
        namespace, name = operator.name.split("::")
        super().__init__(namespace, name, operator.schema(), operator.run)
        self.register_kernel(None)(operator.run)
        self.register_fake(operator.fake)
        self._operator, self._label = operator, labels.label(self, _Definition)
        names = [parameter.name for parameter in operator.inputs]
        self._written: tuple[int | str, ...]
        self._written = (*operator.mutated, *map(names.index, operator.mutated))
        self._usual = torch._library.autograd.make_autograd_impl(self._opoverload, self)
        for key in ("AutogradCPU", "AutogradCUDA"):
            self._lib.impl(name, self._differentiate, key, with_keyset=True)

    @traced_as(_call_in_graph)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The dispatcher would fix a float, misplace a written view, and refuse `func.grad`."""
        given = (*args, *kwargs.values()) if kwargs else args
        varying = torch.SymFloat in map(type, given)
        viewed = self._written and any(map(is_graph_view, given))
        if varying or viewed or torch._C._are_functorch_transforms_active():
            mapped = self._vmap_fn and not functional.wants_gradient(given)
            has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, self._qualname)
            autocast = has("AutocastCUDA") or has("AutocastCPU")
            if not (self._backward_fn or mapped or autocast):
                return self._operator.decomposed(args, kwargs)
        return self._opoverload(*args, **kwargs)

    @untraced
    def _differentiate(self, keys: object, *arguments: Any) -> Any:
        if torch.autograd.forward_ad._current_level >= 0:
            names = tuple(parameter.name for parameter in self._operator.inputs)
            tensors = {n: x for n, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
            autograd.refuse_tangents(Writes(self._qualname, names, ()), tensors)
        wanted = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if wanted and not self._backward_fn:
            return self._operator.recorded(arguments)
        return self._usual(keys, *arguments)


class _Operator:
    """A kernel, and which of its parameters PyTorch passes, mutates and gets back."""

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        outputs: Mapping[str, Callable[..., torch.Tensor]],
        mutated: Sequence[str],
        backward: Kernel | None,
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"(?!\d)\w+::(?!\d)\w+", name, re.ASCII)):
            hint = "give a namespace of your own and a name, as in 'mylib::softmax'"
            raise ArgumentError(f"{name!r} is no name for an operator", hint=hint)
        self.name, self.kernel, self.mutated = name, kernel, mutated
        self.parameters = _parameters_of(name, kernel)
        self._check_roles(outputs)
        self.inputs = [x for x in self.parameters.values() if x.name not in outputs and _passed(x)]
        self.outputs = {x: (make, self._needs(x, make)) for x, make in outputs.items()}
        self._defaults = {x.name: x.default for x in self.parameters.values()}
        self._input_names = [x.name for x in self.inputs]
        self._tensors, self._constants = self._named("tensor"), self._named("const")
        self._checked: set[Hashable] = set()
        self._derive, self._recorders = derive, kernel._warm
        if backward is not None:
            if mutated:
                hint = "leave out backward=, or move what it writes from mutates_args to outputs"
                raise self.refusal("an operator that mutates cannot have a backward kernel", hint)
            _parameters_of(name, backward)
            self._derive = BackwardKernel(name, backward, self.parameters, outputs).derive
            self._recorders = PlanCache()

    def refusal(self, problem: str, hint: str = "") -> ArgumentError:
        return ArgumentError(f"{self.name}: {problem}", hint=hint)

    def run(self, *arguments: Any) -> Any:
        values = self._checked_values(arguments)
        self.kernel(*values.values())
        return self._results(values)

    def fake(self, *arguments: Any) -> Any:
        return self._results(self._bind(arguments))

    def recorded(self, arguments: Sequence[Any]) -> Any:
        """A call that needs a gradient."""
        values = self._differentiable_values(arguments)
        args = [*values.values()]
        if frameworks.is_traced(values[self._present(values)[0]]):
            changes = functional.results_inside_an_operator(
                self.name, self.kernel, args, self._derive
            )
            return self._changed(values, changes)
        recording.call(self.kernel, args, self._recorders, self._derive)
        return self._results(values)

    def decomposed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call as a direct one would be traced or transformed."""
        values = self._differentiable_values(bind(self.name, self.inputs, args, kwargs))
        changes = functional.changes(self.kernel, [*values.values()], derive=self._derive)
        return self._changed(values, changes)

    def _differentiable_values(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """A derived gradient also goes through what an output's function put in it."""
        if self._derive is derive:
            values = self._checked_values(arguments)
        else:
            with torch.no_grad():
                values = self._checked_values(arguments)
        for name in self.outputs:
            if values[name]._base is not None and not values[name].requires_grad:
                values[name] = values[name].detach()  # Autograd writes a view only by a copy.
        return values

    def _changed(self, values: dict[str, Any], changes: functional.Changes) -> Any:
        outputs = {id(values[name]): name for name in self.outputs}
        functional.copy([(x, new) for x, new in changes if id(x) not in outputs])
        return self._results(values | {outputs[id(x)]: y for x, y in changes if id(x) in outputs})

    def _named(self, kind: str) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.kind == kind]

    def _check_roles(self, outputs: Mapping[str, object]) -> None:
        example = "outputs={'y': lambda x: torch.empty_like(x)}"
        if not isinstance(outputs, Mapping):
            raise self.refusal("outputs must map names to functions", f"write {example}")
        tensors, written = self._named("tensor"), [*outputs, *self.mutated]
        if not written:
            hint = f"name the tensors that the kernel writes, as in {example} or mutates_args='y'"
            raise self.refusal("it has no outputs and mutates nothing", hint)
        for name in written:
            if name not in tensors:
                problem = f"{self.kernel.__name__} has no tensor {name!r}"
                raise self.refusal(problem, f"use one of {', '.join(tensors)}")
            if written.count(name) > 1:
                raise self.refusal(f"{name} is named twice in outputs and mutates_args")
        if set(tensors) == set(outputs):
            hint = "let the caller make the tensor, and name it in mutates_args"
            raise self.refusal("no argument is a tensor, from which to tell the device", hint)
        for name in self.parameters:
            if not name.isascii():
                raise self.refusal(f"PyTorch takes only ASCII names, and not {name}")

    def _needs(self, output: str, make: Callable[..., torch.Tensor]) -> list[str]:
        """The arguments that an output's function asks for."""
        known = [parameter.name for parameter in self.inputs]
        hint = f"give a function of any of {', '.join(known)}, which returns a new tensor"
        try:
            asked = inspect.signature(make).parameters.values()
        except (TypeError, ValueError):
            raise self.refusal(f"{output} needs a function with named parameters", hint) from None
        for each in asked:
            by_name = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            if not (by_name and (each.name in known or each.default is not _NO_DEFAULT)):
                raise self.refusal(f"the function for {output} asks for {each}", hint)
        return [each.name for each in asked if each.name in known]

    def schema(self) -> str:
        """Such as `(Tensor x, Tensor(a1!) y, float eps=1e-05) -> (Tensor)`."""
        declarations: list[str] = []
        optional = True
        for number, parameter in reversed(list(enumerate(self.inputs))):
            name, kind, default = parameter
            written = f"(a{number}!)" if name in self.mutated else ""
            if isinstance(parameter, OptionalTensor):
                optional = optional and default is None
                declaration = f"Tensor{written}? {name}" + "=None" * optional
            else:
                optional = optional and isinstance(default, int | float) and math.isfinite(default)
                declaration = f"{_SCHEMA_TYPES[kind]}{written} {name}"
                if optional:
                    number_type: Any = {"int": int, "float": float}.get(kind, type(default))
                    declaration += f"={number_type(default)}"
            declarations.insert(0, declaration)
        return f"({', '.join(declarations)}) -> ({', '.join('Tensor' for _ in self.outputs)})"

    def _bind(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The kernel's arguments in order. PyTorch leaves out the last if they have defaults."""
        values = self._defaults.copy()
        values.update(zip(self._input_names, arguments, strict=False))
        for name, (make, needs) in self.outputs.items():
            values[name] = made = make(**{need: values[need] for need in needs})
            if not isinstance(made, torch.Tensor):
                problem = f"the function for {name} gave a {type(made).__name__}"
                raise self.refusal(problem, "return a new tensor, as x.new_empty(shape) does")
        return values

    def _results(self, values: Mapping[str, Any]) -> Any:
        results = tuple(values[name] for name in self.outputs)
        return results[0] if len(results) == 1 else results or None

    def _checked_values(self, arguments: Sequence[Any]) -> dict[str, Any]:
        values = self._bind(arguments)
        # Of the arguments, only these can change which tensors a kernel writes.
        types = [(x, values[x].dtype, values[x].ndim) for x in self._present(values)]
        key = *types, *[settled(values[name]) for name in self._constants]
        if key not in self._checked:
            self._check_writes(values)
            self._checked.add(key)
        return values

    def _present(self, values: Mapping[str, Any]) -> list[str]:
        return [name for name in self._tensors if values[name] is not None]

    def _check_writes(self, values: Mapping[str, Any]) -> None:
        """A write that PyTorch was not told of would be reordered or dropped without a word."""
        for name in Form(self.kernel, [*values.values()]).variant.outputs:
            if name not in self.outputs and name not in self.mutated:
                raise self.refusal(
                    f"{self.kernel.__name__} writes to {name}, which is only to be read",
                    "name it in outputs or mutates_args",
                )
        present = sorted(self._present(values), key=self.outputs.__contains__)
        for owner, name in combinations(present, 2):
            made = values[name]
            if name in self.outputs and share_memory(values[owner], made) and made.numel():
                hint = "return a new tensor, or name the argument in mutates_args"
                raise self.refusal(f"the function for {name} gave the memory of {owner}", hint)


def _parameters_of(operator: str, kernel: object) -> dict[str, Parameter]:
    if not isinstance(kernel, Kernel):
        problem = f"{operator}: expected a kernel, not a {type(kernel).__name__}"
        raise ArgumentError(problem, hint="pass a function that is marked @wl.kernel")
    return {parameter.name: parameter for parameter in kernel._source.parameters}


def _passed(parameter: Parameter) -> bool:
    """PyTorch can pass a constant only if it is a number. Any other keeps its default."""
    default = parameter.default
    return parameter.kind != "const" or default is _NO_DEFAULT or isinstance(default, int | float)
