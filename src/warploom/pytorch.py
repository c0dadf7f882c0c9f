"""Kernels as PyTorch operators, which `torch.compile`, CUDA graphs and autograd can see."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from warploom.errors import ArgumentError
from warploom.jit import Kernel
from warploom.language import Parameter, signature
from warploom.language.parameters import OptionalTensor
from warploom.runtime.dynamo import untraced
from warploom.runtime.writes import Writes

try:
    import torch
except ModuleNotFoundError as error:
    if error.name == "torch":
        error.msg = "warploom.pytorch needs PyTorch: run `pip install torch`"
    raise

from warploom.runtime import autograd

__all__ = ["custom_op"]

_NO_DEFAULT = inspect.Parameter.empty
_SCHEMA_TYPES = {"tensor": "Tensor", "int": "SymInt", "float": "float", "const": "Scalar"}
_GRADIENT = "grad_"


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

    The parameters of `backward` are matched by name too: `x` is the forward kernel's `x`, and
    `grad_x` is its gradient. An output's is given, and an input's starts at zero and is written.
    """
    mutated = [mutates_args] if isinstance(mutates_args, str) else list(mutates_args)
    forward = _Operator(name, kernel, outputs or {}, mutated)
    gradients = None if backward is None else _Gradients(forward, backward)
    definition = forward.register()
    if gradients:
        definition.register_autograd(gradients.compute, setup_context=gradients.save)
    return definition


class _Operator:
    """A kernel, and which of its parameters PyTorch passes, mutates and gets back."""

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        outputs: Mapping[str, Callable[..., torch.Tensor]],
        mutated: Sequence[str],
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

    def refusal(self, problem: str, hint: str = "") -> ArgumentError:
        return ArgumentError(f"{self.name}: {problem}", hint=hint)

    def register(self) -> torch.library.CustomOpDef:
        definition = torch.library.custom_op(
            self.name, self._run, mutates_args=self.mutated, schema=self._schema()
        )
        definition.register_fake(lambda *arguments: self._results(self._bind(arguments)))
        self._guard_autograd(definition)
        return definition

    def _guard_autograd(self, definition: torch.library.CustomOpDef) -> None:
        """PyTorch's own autograd kernel drops tangents, and does not follow mutated arguments."""
        usual = torch._library.autograd.make_autograd_impl(definition._opoverload, definition)
        names = tuple(x.name for x in self.inputs if x.kind == "tensor")

        def guarded(keys: object, *arguments: Any) -> Any:
            given = dict(zip(self._input_names, arguments, strict=False))
            present = tuple(name for name in names if given.get(name) is not None)
            written = tuple(present.index(name) for name in self.mutated if name in present)
            tensors = dict(enumerate(given[name] for name in present))
            record = autograd.prepare(Writes(self.name, present, written), tensors)
            results = usual(keys, *arguments)
            if record:
                record()
            return results

        for key in ("AutogradCPU", "AutogradCUDA"):
            definition._lib.impl(definition._name, guarded, key, with_keyset=True)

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

    def _schema(self) -> str:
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

    def _run(self, *arguments: Any) -> Any:
        values = self._bind(arguments)
        # Of the arguments, only these can change which tensors a kernel writes.
        types = tuple((x, values[x].dtype, values[x].ndim) for x in self._present(values))
        key = types, tuple(values[name] for name in self._constants)
        if key not in self._checked:
            self._check_writes(values)
            self._checked.add(key)
        self.kernel(*values.values())
        return self._results(values)

    def _present(self, values: Mapping[str, Any]) -> list[str]:
        return [name for name in self._tensors if values[name] is not None]

    def _check_writes(self, values: Mapping[str, Any]) -> None:
        """A write that PyTorch was not told of would be reordered or dropped without a word."""
        variant, _ = self.kernel.trace(*values.values())
        for name in variant.outputs:
            if name not in self.outputs and name not in self.mutated:
                raise self.refusal(
                    f"{self.kernel.__name__} writes to {name}, which is only to be read",
                    "name it in outputs or mutates_args; a backward kernel writes only gradients",
                )
        owners: dict[int, str] = {}
        for name in sorted(self._present(values), key=self.outputs.__contains__):
            owner = owners.setdefault(values[name].untyped_storage().data_ptr(), name)
            if owner != name and name in self.outputs and values[name].numel():
                hint = "return a new tensor, or name the argument in mutates_args"
                raise self.refusal(f"the function for {name} gave the memory of {owner}", hint)


class _Gradients:
    """A backward kernel, as a second operator that mutates the inputs' gradients."""

    def __init__(self, forward: _Operator, kernel: Kernel) -> None:
        if forward.mutated:
            hint = "move what it writes from mutates_args to outputs"
            raise forward.refusal("an operator that mutates cannot have a backward kernel", hint)
        self._forward, self._kernel = forward, kernel
        tensors = [x.name for x in forward.parameters.values() if x.kind == "tensor"]
        known = {_GRADIENT + name: "tensor" for name in tensors}
        known |= {name: parameter.kind for name, parameter in forward.parameters.items()}
        parameters = _parameters_of(forward.name, kernel)
        for name, kind, default in parameters.values():
            if name not in known and default is _NO_DEFAULT:
                problem = f"nothing matches the parameter {name} of {kernel.__name__}"
                raise forward.refusal(problem, f"name it as one of {', '.join(known)}")
            if (known.get(name, kind) == "tensor") != (kind == "tensor"):
                problem = f"{kernel.__name__} has {name} as {kind}, but it is {known[name]}"
                raise forward.refusal(problem, "annotate it as the forward kernel does")

        taken = [x for x in tensors if _GRADIENT + x in parameters.keys() - forward.parameters]
        self._saved = [name for name in tensors if name in parameters]
        self._given = [name for name in taken if name in forward.outputs]
        self._written = [name for name in taken if name not in forward.outputs]
        if not (self._given and self._written):
            raise forward.refusal(
                f"{kernel.__name__} must take the gradients of an output and of an input",
                f"name them as {', '.join(_GRADIENT + name for name in tensors)}",
            )
        mutated = [_GRADIENT + name for name in self._written]
        for name in (x.name for x in forward.inputs if isinstance(x, OptionalTensor)):
            for own in parameters.keys() & {name, _GRADIENT + name}:
                if not isinstance(parameters[own], OptionalTensor):
                    problem = f"{name} may be None, but {own} of {kernel.__name__} may not"
                    raise forward.refusal(problem, "annotate it as wl.Tensor | None")
        self._backward = _Operator(f"{forward.name}_backward", kernel, {}, mutated)
        self._call = self._backward.register()

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Keep only the tensors that the backward kernel takes."""
        forward = self._forward
        values = {x.name: value for x, value in zip(forward.inputs, inputs, strict=True)}
        ctx.numbers = {name: x for name, x in values.items() if not isinstance(x, torch.Tensor)}
        results = [output] if isinstance(output, torch.Tensor) else output
        values.update(zip(forward.outputs, results, strict=True))
        ctx.save_for_backward(*(values[name] for name in self._saved))
        present = [name for name in self._written if values[name] is not None]
        ctx.layouts = {name: (values[name].shape, values[name].dtype) for name in present}
        ctx.mark_non_differentiable(*(values[x] for x in forward.outputs if x not in self._given))

    def compute(self, ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        forward, kernel = self._forward, self._kernel.__name__
        if torch.is_grad_enabled():
            hint = "leave out create_graph=True"
            raise forward.refusal(f"{kernel} has no derivative of its own", hint)
        names = [parameter.name for parameter in forward.inputs]
        for name, needed in zip(names, ctx.needs_input_grad, strict=False):
            if needed and name not in self._written:
                hint = f"give it a parameter {_GRADIENT}{name}, or pass {name}.detach()"
                raise forward.refusal(f"{name} needs a gradient, and {kernel} gives none", hint)

        given = dict(zip(forward.outputs, gradients, strict=True))
        zeros = given[self._given[0]].new_zeros
        made = {name: zeros(shape, dtype=dtype) for name, (shape, dtype) in ctx.layouts.items()}
        found = dict.fromkeys(self._written) | given | made
        values = {_GRADIENT + name: gradient for name, gradient in found.items()}
        values |= ctx.numbers | dict(zip(self._saved, ctx.saved_tensors, strict=True))
        self._call(*(values.get(x.name, x.default) for x in self._backward.inputs))
        return tuple(made.get(name) for name in names)


def _parameters_of(operator: str, kernel: object) -> dict[str, Parameter]:
    if not isinstance(kernel, Kernel):
        problem = f"{operator}: expected a kernel, not a {type(kernel).__name__}"
        raise ArgumentError(problem, hint="pass a function that is marked @wl.kernel")
    return {parameter.name: parameter for parameter in signature(kernel.function)}


def _passed(parameter: Parameter) -> bool:
    """PyTorch can pass a constant only if it is a number. Any other keeps its default."""
    default = parameter.default
    return parameter.kind != "const" or default is _NO_DEFAULT or isinstance(default, int | float)
