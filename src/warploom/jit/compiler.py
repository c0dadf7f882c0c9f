"""From a function to code, doing each step only when something that it depends on is new.

Source    one function
Variant   its trace for some facts and constants, through the passes that need no more
Code      the variant with a schedule chosen for a target; lowered and built on demand
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, get_args

from warploom import codegen, language, passes
from warploom.errors import ArgumentError, ToolError
from warploom.ir import Program, Tensor, Value, host, ops, to_text
from warploom.ir.rewrite import clone_program, parameters, written_tensors
from warploom.jit import disk, facts
from warploom.jit.arguments import Call
from warploom.jit.lengths import open_lengths
from warploom.jit.locks import Lock
from warploom.jit.recent import remember
from warploom.schedule import Schedule
from warploom.targets import Target, limits

MOST_VARIANTS = 256
MOST_CHOICES = 1024
MOST_CODES = 256
Size = tuple[int, ...] | int


class Code:
    """A program whose schedule is chosen. Emulating it needs neither LLVM nor ptxas."""

    def __init__(
        self,
        chosen: Program,
        text: str,
        context: passes.Context,
        via: codegen.Route = "llvm",
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` may refuse the program. What is on disk has passed it."""
        self.target, self.context, self.via = context.target, context, via
        self._chosen, self._text, self._check = chosen, text, check
        self._program: Program | None = None
        self._binary: codegen.Binary | None = None
        self._routes = {via: self}
        self._lock = Lock()

    def through(self, via: codegen.Route) -> Code:
        """The same program, built by another route."""
        if via not in (routes := get_args(codegen.Route)):
            raise ArgumentError(f"cannot compile via {via!r}", hint=f"use {' or '.join(routes)}")
        with self._lock:
            if via not in self._routes:
                self._routes[via] = Code(self._chosen, self._text, self.context, via, self._check)
                self._routes[via]._program = self._program
            return self._routes[via]

    @property
    def program(self) -> Program:
        """The thread-level program."""
        with self._lock:
            if self._program is None:
                self._check()
                program = clone_program(self._chosen)
                passes.run(program, self.context, passes.LOWER)
                for launch in program.body.find(ops.Launch):
                    limits.check_block(launch, self.target)
                self._program = program
            return self._program

    def lower(self) -> Program:
        """The thread-level program, for a caller who is likely to want the binary next."""
        with self._lock:
            if self._program is None:
                with suppress(ToolError):  # A missing tool matters only once it is needed.
                    self._recall()
            return self.program

    def build(self) -> codegen.Binary:
        """The binary, from memory, from disk or from the back end."""
        with self._lock:
            if self._binary is None:
                key = self._recall()
                if self._binary is None:
                    self._binary = codegen.build(self.program, self.target, self.via)
                    disk.store(key, self.program, self._binary)
            return self._binary

    def _recall(self) -> str:
        """Take what the disk has, or else let LLVM load while the passes run. Give the key."""
        key = disk.key_for(self._text, self.target, self.via)
        if entry := disk.load(key):
            self._program, self._binary = self._program or entry[0], entry[1]
        else:
            codegen.warm_up()
        return key

    @cached_property
    def launches(self) -> dict[ops.Launch, list[Value]]:
        """Each launch, in order, with its parameters."""
        return {launch: parameters(launch) for launch in self.program.body.find(ops.Launch)}

    def kernels(self, target: Target) -> dict[ops.Launch, codegen.Resources]:
        """The built kernel of each launch, once it is known to fit a chip."""
        binary = self.build()
        kernels = dict(zip(self.launches, binary.kernels, strict=True))
        for launch, resources in kernels.items():
            limits.check_block(launch, target, resources.registers)
        return kernels


class _Watched(Mapping[str, Size]):
    """Sizes that note which of them are looked at."""

    def __init__(self, sizes: Mapping[str, Size], read: set[str]) -> None:
        self.sizes, self.read = sizes, read

    def __getitem__(self, name: str) -> Size:
        size = self.sizes[name]
        self.read.add(name)
        return size

    def __iter__(self) -> Iterator[str]:
        return iter(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)


class Variant:
    """A function as traced for tensors of certain types, and certain constants."""

    def __init__(self, function: Callable[..., Any], call: Call, types: dict[str, Tensor]) -> None:
        self.types, self.constants = types, call.constants
        arguments = {
            name: language.TensorArgument(types[name], value.shape) if name in types else value
            for name, value in call.values.items()
        }
        pinned = language.trace(function, [*arguments.values()])
        self.traced, self._prepared = open_lengths(function, [*arguments.values()], pinned)
        self._opened = None if self.traced is pinned else (function, arguments)
        self._in_doubt = bool(self.traced.doubts)
        self._read: set[str] = set()
        self._choices: dict[Hashable, Code] = {}
        self._codes: dict[tuple[str, Target], Code] = {}
        self._lock = Lock()

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        body = self.traced.program.body
        written = written_tensors(body)
        return tuple(value.hint for value in body.arguments if value in written)

    def as_written(self, sizes: Mapping[str, Size]) -> Program:
        """What identifies the kernel for a call, with the extents of all `whole` axes built in."""
        if not self._opened:
            return self.traced.as_written
        function, arguments = self._opened
        for name, size in sizes.items():
            given = (
                language.TensorArgument(self.types[name], size) if isinstance(size, tuple) else size
            )
            arguments = arguments | {name: given}
        return language.trace(function, [*arguments.values()]).as_written

    def has_pins_of(self, call: Call) -> bool:
        return all(call.pinned(*place) == size for place, size in self.traced.pins.items())

    def check_call(self, call: Call) -> None:
        """Refuse arguments that no code for this variant could serve."""
        call.check_outputs(self.outputs)
        host.check_sizes(self.traced.program, call.host_values)
        facts.check_rivals(call.views, self.traced.dependences.rivals)
        self.traced.dependences.check(call.sizes)

    def check_tilings(self) -> None:
        """Refuse a kernel whose results on sample data change with a tile size."""
        if self._in_doubt:
            from warploom.jit.tilings import try_tilings

            try_tilings(self.traced)
            self._in_doubt = False

    def check_facts(self, call: Call) -> None:
        """Refuse arguments of which something that was assumed in tracing is untrue."""
        for problem in self._violations(call):
            raise ArgumentError(problem, hint="compile the kernel for these arguments")

    def _violations(self, call: Call) -> Iterator[str]:
        for name in sorted(call.views.keys() ^ self.types.keys()):
            given, wanted = ("None", "an array") if name in self.types else ("an array", "None")
            yield f"{name} is {given}, but the code is for {wanted}"
        for name, constant in call.constants.items():
            if constant != self.constants[name]:
                yield f"{name} is {call.values[name]!r}, but the code is for another value"
        plain = {name: facts.tensor_type(view) for name, view in call.views.items()}
        for name, found in facts.Overlaps(call.views, self.outputs).marked(plain).items():
            if problem := facts.violation(name, call.views[name], found, self.types[name]):
                yield problem
        for (name, dimension), size in self.traced.pins.items():
            if (found_size := call.pinned(name, dimension)) != size:
                what = name if dimension is None else f"{name}.shape[{dimension}]"
                yield f"{what} is {found_size}, but the code is for {size}"

    def code(self, call: Call, schedule: Schedule, target: Target) -> Code:
        """The code for a call's sizes. Sizes that no choice has looked at do not count."""
        sizes = call.sizes

        def choice() -> Hashable:
            return schedule, target, frozenset((name, sizes[name]) for name in self._read)

        with self._lock:
            if code := self._choices.get(choice()):
                return code
            context = passes.Context(target, schedule, _Watched(sizes, self._read))
            if self._prepared is None:
                prepared = clone_program(self.traced.program)
                passes.run(prepared, context, passes.PREPARE)
                self._prepared = prepared
            chosen = clone_program(self._prepared)
            passes.run(chosen, context, passes.CHOOSE)
            text = to_text(chosen)
            code = self._codes.get((text, target))
            context = passes.Context(target, schedule, sizes)
            code = code or Code(chosen, text, context, check=self.check_tilings)
            remember(self._codes, (text, target), code, MOST_CODES)
            return remember(self._choices, choice(), code, MOST_CHOICES)


class Source:
    """A kernel's function and its traces, which all its schedules share."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.parameters = function, language.signature(function)
        self._variants: dict[Hashable, list[Variant]] = {}
        self._lock = Lock()

    def variant(self, call: Call) -> Variant:
        """The trace that fits a call, whose arguments it checks."""
        types = {name: facts.tensor_type(view) for name, view in call.views.items()}
        variant = self._traced(call, types)
        variant.check_call(call)
        # Which overlaps count depends on what is written, and only a trace tells that.
        marked = facts.Overlaps(call.views, variant.outputs).marked(types)
        if marked != types:
            variant = self._traced(call, marked)
            variant.check_call(call)
        return variant

    def _traced(self, call: Call, types: dict[str, Tensor]) -> Variant:
        key = tuple(types.values()), tuple(call.constants.items())
        with self._lock:
            known = [each for each in self._variants.get(key, ()) if each.traced.is_current()]
            for variant in known:
                if variant.has_pins_of(call):
                    return variant
            variant = Variant(self.function, call, types)
            remember(self._variants, key, [variant, *known][:MOST_VARIANTS], MOST_VARIANTS)
            return variant
