"""From a function to code, doing each step only when something that it depends on is new.

Source    one function
Variant   its trace for some facts and constants, through the passes that need no more
Code      the variant with a schedule chosen for a target; lowered and built on demand
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, get_args
from weakref import WeakValueDictionary

from warploom import codegen, language, passes
from warploom.errors import ArgumentError, ToolError, WarploomError
from warploom.ir import Program, Tensor, Value, host, ops, to_text
from warploom.ir.parser import parse
from warploom.ir.rewrite import clone_program, parameters, written_tensors
from warploom.jit import disk, facts, size_classes
from warploom.jit.arguments import Call, bind
from warploom.jit.choices import Choices, Size, Sizes, choose
from warploom.jit.lengths import open_lengths
from warploom.jit.locks import Lock
from warploom.jit.recent import remember
from warploom.schedule import Schedule
from warploom.targets import Target, limits

MOST_VARIANTS = 256
MOST_SCHEDULES = 256
MOST_CHOICES = 1024
MOST_CODES = 256
_SEVERAL_LAUNCHES = Schedule().persistent(False)


class Code:
    """A program whose schedule is chosen. Emulating it needs neither LLVM nor ptxas."""

    def __init__(
        self,
        text: str,
        context: passes.Context,
        chosen: Program | None = None,
        via: codegen.Route = "llvm",
        check: Callable[[], None] = lambda: None,
        built: MutableMapping[str, Code] | None = None,
    ) -> None:
        """`chosen` is what `text` parses to, where that is at hand.

        `check` may refuse the program. What is on disk has passed it. `built` has other code of
        the same function, by the key of its binary.
        """
        self.text, self.target, self.context, self.via = text, context.target, context, via
        self._chosen, self._check = chosen, check
        self._built = WeakValueDictionary() if built is None else built
        self._program: Program | None = None
        self._binary: codegen.Binary | None = None
        self._routes = {via: self}
        self.setback = ""
        """Why it stands in for the one launch that the default chose, if it does."""
        self._lock = Lock()

    def through(self, via: codegen.Route) -> Code:
        """The same program, built by another route."""
        if via not in (routes := get_args(codegen.Route)):
            raise ArgumentError(f"cannot compile via {via!r}", hint=f"use {' or '.join(routes)}")
        with self._lock:
            if via not in self._routes:
                other = Code(self.text, self.context, self._chosen, via, self._check, self._built)
                other._program, self._routes[via] = self._program, other
            return self._routes[via]

    @property
    def program(self) -> Program:
        """The thread-level program."""
        with self._lock:
            if self._program is None:
                self._check()
                self._program = self.lowered()
            return self._program

    def lowered(self, after: Callable[[str, Program], None] | None = None) -> Program:
        """A thread-level program of the caller's own, which `after` sees when each pass is done."""
        program = clone_program(self._chosen or parse(self.text, "the chosen program"))
        passes.run(program, self.context, passes.LOWER, after)
        for launch in program.body.find(ops.Launch):
            limits.check_block(launch, self.target)
        facts.erase_divisors(program)
        return program

    def lower(self) -> Program:
        """The thread-level program, for a caller who is likely to want the binary next."""
        with self._lock:
            if self._program is None:
                with suppress(ToolError):  # A missing tool matters only once it is needed.
                    self._recall()
            return self.program

    @cached_property
    def refusal(self) -> str:
        """The message of the error that lowering raises, if any."""
        try:
            self.lower()
        except WarploomError as error:
            return error.message
        return ""

    def build(self) -> codegen.Binary:
        """The binary, from memory, from disk or from the back end.

        Programs that lower to the same code share one binary, whatever facts they started from.
        """
        with self._lock:
            if self._binary is None:
                self._recall()
            if self._binary is None:
                lowered = to_text(self.program)
                key = disk.key_for(lowered, self.target, self.via)
                self._take(key)
                if self._binary is None:
                    self._binary = codegen.build(self.program, self.target, self.via)
                    self._built[key] = self
                    disk.store(key, lowered, self._binary)
                disk.link(self.key, key)
            return self._binary

    @property
    def key(self) -> str:
        """That of its link in the disk cache."""
        return disk.key_for(self.text, self.target, self.via)

    def _recall(self) -> None:
        """Take the binary that the disk links to, or else let LLVM load while the passes run."""
        if key := disk.follow(self.key):
            self._take(key)
        if self._binary is None:
            codegen.warm_up()

    def _take(self, key: str) -> None:
        if twin := self._built.get(key):
            self._program, self._binary = self._program or twin._program, twin._binary
        elif entry := disk.load(key):
            self._program, self._binary = self._program or entry[0], entry[1]
            self._built[key] = self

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


class Variant:
    """A function as traced for tensors of certain types, and certain constants."""

    def __init__(self, source: Source, call: Call, types: dict[str, Tensor]) -> None:
        self._trace, self._check, self._built = source.trace, source.check, source.built
        self.types, self.constants = types, call.constants
        arguments = {
            name: language.TensorArgument(types[name], value.shape) if name in types else value
            for name, value in call.values.items()
        }
        self.traced, self._prepared, self._is_open = source.trace(arguments)
        self._arguments = arguments
        self._in_doubt = bool(self.traced.doubts)
        self._choices: dict[tuple[Schedule, Target], tuple[Choices, Choices]] = {}
        """Those that `precompile` stored, and those that calls made."""
        self._codes: dict[tuple[str, Target], Code] = {}
        self._lock = Lock()

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        body = self.traced.program.body
        written = written_tensors(body)
        return tuple(value.hint for value in body.arguments if value in written)

    def as_written(self, sizes: Sizes) -> Program:
        """What identifies the kernel for a call: only its `whole` axes' extents are built in."""
        types = {name: facts.without_short_rows(kind) for name, kind in self.types.items()}
        if not self._is_open and types == self.types:
            return self.traced.as_written
        arguments = self._arguments | {
            name: language.TensorArgument(types[name], size) if isinstance(size, tuple) else size
            for name, size in sizes.items()
        }
        return self._trace(arguments, pinned=True).traced.as_written

    def has_pins_of(self, call: Call) -> bool:
        return all(call.pinned(*place) == size for place, size in self.traced.pins.items())

    def check_call(self, call: Call) -> None:
        """Refuse arguments that no code for this variant could serve."""
        self._check(self, call)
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

    def violation(self, call: Call, divisors: bool = True) -> str | None:
        """What was assumed in tracing, and is untrue of some arguments."""
        types = self.types
        if not divisors:
            types = {name: facts.without_divisors(kind) for name, kind in types.items()}
        return next(self._violations(call, types), None)

    def violation_of(self, code: Code, call: Call) -> str | None:
        """The same, among the facts that some code has a use for."""
        if problem := self.violation(call, divisors=False):
            return problem
        arguments = parse(code.text, "the chosen program").body.arguments
        kept = {x.hint: x.type for x in arguments if isinstance(x.type, Tensor)}
        return next(self._violations(call, {x: kept[x] for x in self.types}), None)

    def _violations(self, call: Call, types: dict[str, Tensor]) -> Iterator[str]:
        for name in sorted(call.views.keys() ^ self.types.keys()):
            given, wanted = ("None", "an array") if name in self.types else ("an array", "None")
            yield f"{name} is {given}, but the code is for {wanted}"
        for name, constant in call.constants.items():
            if constant != self.constants[name]:
                yield f"{name} is {call.values[name]!r}, but the code is for another value"
        plain = {name: facts.tensor_type(view) for name, view in call.views.items()}
        for name, found in facts.Overlaps(call.views, self.outputs).marked(plain).items():
            if problem := facts.violation(name, call.views[name], found, types[name]):
                yield problem
        for (name, dimension), size in self.traced.pins.items():
            if (found_size := call.pinned(name, dimension)) != size:
                what = name if dimension is None else f"{name}.shape[{dimension}]"
                yield f"{what} is {found_size}, but the code is for {size}"

    def rounded(self, sizes: Sizes) -> dict[str, Size]:
        """The sizes that passes see: those of their classes, unless they are built in."""

        def one(name: str, dimension: int | None, size: int) -> int:
            if (name, dimension) in self.traced.pins:
                return size
            contiguous = dimension is not None and self.types[name].strides[dimension].value == 1
            return size_classes.rounded(size, contiguous)

        return {
            name: tuple(one(name, *each) for each in enumerate(size))
            if isinstance(size, tuple)
            else one(name, None, size)
            for name, size in sizes.items()
        }

    def prepared(self, target: Target) -> Program:
        """The program after the passes that depend on nothing else."""
        with self._lock:
            if self._prepared is None:
                prepared = clone_program(self.traced.program)
                passes.run(prepared, passes.Context(target), passes.PREPARE)
                self._prepared = prepared
            return self._prepared

    def key_of_choices(self, schedule: Schedule, target: Target) -> str:
        return disk.key_of_choices(self._text, schedule, target)

    @cached_property
    def _text(self) -> str:
        return to_text(self.traced.program)

    def forget_choices(self, schedule: Schedule, target: Target) -> None:
        """The next call reads those on disk again."""
        with self._lock:
            self._choices.pop((schedule, target), None)

    def code(self, call: Call, schedule: Schedule, target: Target) -> Code:
        """The code for a call's class of sizes."""
        return self.code_for(self.rounded(call.sizes), schedule, target)

    def code_for(self, sizes: Sizes, schedule: Schedule, target: Target) -> Code:
        """The code for rounded sizes. Those that no choice has looked at do not count."""
        code = self._code_for(sizes, schedule, target)
        if refusal := self._refusal(code, schedule):
            code = self._code_for(sizes, _SEVERAL_LAUNCHES, target)
            code.setback = refusal
        return code

    def workable(self, sizes: Sizes, schedule: Schedule, target: Target) -> Schedule:
        """The schedule that `code_for` follows."""
        refusal = self._refusal(self._code_for(sizes, schedule, target), schedule)
        return _SEVERAL_LAUNCHES if refusal else schedule

    def _refusal(self, code: Code, schedule: Schedule) -> str:
        """Why the one launch that the default chose cannot be had. Only lowering tells."""
        if schedule != Schedule() or "cooperative=true" not in code.text:
            return ""
        loops = self.prepared(code.target).body.find(ops.Parallel)
        return "" if any(loop.cooperative for loop in loops) else code.refusal

    def _code_for(self, sizes: Sizes, schedule: Schedule, target: Target) -> Code:
        with self._lock:
            if not (known := self._choices.get((schedule, target))):
                stored = disk.load_choices(self.key_of_choices(schedule, target))
                known = stored, Choices(MOST_CHOICES)
                remember(self._choices, (schedule, target), known, MOST_SCHEDULES)
            (stored, recent), program = known, None
            if not (chosen := stored.find(sizes) or recent.find(sizes)):
                chosen, program = choose(self.prepared(target), schedule, target, sizes)
            if not (code := self._codes.get((chosen.text, target))):
                context = passes.Context(target, schedule, sizes)
                code = Code(chosen.text, context, program, "llvm", self.check_tilings, self._built)
            if program:
                recent.add(chosen._replace(text=code.text))  # Equal choices then share one string.
            return remember(self._codes, (code.text, target), code, MOST_CODES)


class Source:
    """A kernel's function and its traces, which all its schedules share."""

    class Trace(NamedTuple):
        traced: language.Traced
        prepared: Program | None
        """Its program after `PREPARE`, if that has been needed."""
        is_open: bool
        """It leaves the extent of some `whole` axis to run time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.parameters = function, language.signature(function)
        self.name = function.__name__
        self.derived: dict[Hashable, Any] = {}
        """Its backward kernels."""
        self.built: MutableMapping[str, Code] = WeakValueDictionary()
        self._variants: dict[Hashable, list[Variant]] = {}
        self._lock = Lock()

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        return bind(self.name, self.parameters, args, kwargs)

    def trace(self, arguments: Mapping[str, object], pinned: bool = False) -> Trace:
        values = [*arguments.values()]
        plain = language.trace(self.function, values)
        traced, prepared = (plain, None) if pinned else open_lengths(self.function, values, plain)
        return Source.Trace(traced, prepared, traced is not plain)

    def check(self, variant: Variant, call: Call) -> None:
        """Where a derived kernel refuses what its program does not show to be wrong."""

    def plain_call(self, call: Call) -> tuple[Variant, Sizes] | None:
        """For a kernel that only adds stores to another, the call whose tuning it takes over."""
        return None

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
            variant = Variant(self, call, types)
            remember(self._variants, key, [variant, *known][:MOST_VARIANTS], MOST_VARIANTS)
            return variant
