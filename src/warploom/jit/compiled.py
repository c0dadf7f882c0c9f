"""`Compiled`: one kernel as built for one target."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from warploom import runtime
from warploom.codegen import Resources
from warploom.errors import ArgumentError, KernelError, NoDeviceError, WarploomError
from warploom.ir import host
from warploom.ir.arithmetic import Number
from warploom.jit import emulation
from warploom.jit.arguments import Call
from warploom.jit.compiler import Code, Source, Variant
from warploom.jit.dispatch import Dispatcher
from warploom.jit.stages import Stages
from warploom.jit.writes import writes_of
from warploom.passes.context import Remark
from warploom.runtime import copies
from warploom.runtime.dynamo import untraced
from warploom.runtime.writes import writing
from warploom.targets import Target, limits
from warploom.targets.occupancy import occupancy

if TYPE_CHECKING:
    from warploom.jit.detail import Detailed
    from warploom.jit.tracing import Instrumented, Tracer
    from warploom.trace import Trace


class Compiled(Dispatcher):
    """What `Kernel.compile` gives. Calling it runs this very code on a GPU that can."""

    _follows_source = False

    target: Target
    outputs: tuple[str, ...]
    """The names of the parameters that are written."""
    stages: Stages

    def __init__(
        self,
        source: Source,
        variant: Variant,
        code: Code,
        arguments: Sequence[host.Strided | Number],
    ) -> None:
        """`arguments` are the shapes and scalars that it was compiled for."""
        super().__init__(source)
        self._variant, self._code, self._arguments = variant, code, arguments
        self.target, self.outputs = code.target, variant.outputs
        code.lower()
        self.stages = Stages(source.function, variant.traced.program, code)

    def __repr__(self) -> str:
        return f"<{self._source.name} compiled for {self.target.name}>"

    @cached_property
    @untraced
    def launches(self) -> tuple[Resources, ...]:
        return tuple(self._code.kernels(self.target).values())

    @property
    @untraced
    def binary(self) -> bytes:
        """The cubin or the HSACO, with one kernel for each launch. It is built on first use."""
        self._code.kernels(self.target)
        return self._code.build().image

    @property
    @untraced
    def notices(self) -> tuple[str, ...]:
        """What the assembler remarked on."""
        return self._code.build().notices

    @cached_property
    @untraced
    def remarks(self) -> tuple[Remark, ...]:
        """What the compiler did and declined to do, in the order of the source.

        It runs the passes again and builds the binary. Without the tools, spills are left out.
        """
        from warploom.explain.grids import grid_remarks
        from warploom.explain.remarks import arrange, stage_remarks
        from warploom.explain.spills import spill_remarks

        programs = [self.stages.program(name) for name in self.stages.ir_names]
        found = [*stage_remarks(programs, self.target), *self.stages.pass_remarks]
        if setback := self._code.setback:
            text = f"the parallel loops are launched one by one, as one is refused: {setback}"
            found.append(Remark(programs[0].location, "schedule", text))
        found += grid_remarks(programs, self._arguments, self.target)
        found += spill_remarks(programs[-1], self._code.build, self.stages)
        return arrange(found, programs[0].location.file)

    @property
    @untraced
    def resources(self) -> Resources:
        """What the first launch takes of the chip."""
        if not self.launches:
            program = self._code.program
            raise KernelError(f"{program.name} writes nothing, so has no launch", program.location)
        return self.launches[0]

    @untraced
    def emulate(
        self, /, *args: Any, stage: str | None = None, block_order: int | None = None, **kwargs: Any
    ) -> None:
        """Run the thread-level code, or the IR of another stage, on host arrays in place.

        `block_order` is a seed: the blocks then overtake one another at random.
        """
        program = self._code.program if stage is None else self.stages.program(stage)
        call = self._checked(args, kwargs)
        with writing(writes_of(self._variant), call.arrays):
            emulation.emulate(program, call, self.target, block_order)

    @untraced
    def trace(self, /, *args: Any, **kwargs: Any) -> Trace:
        """Run once on a GPU, and wait, with each block recording its SM, its start and its end.

        With `detail=True` each role also records its loops and waits, and the cost of that is
        timed on copies of the outputs. A kernel's own parameter of that name goes first.
        """
        unbound = [parameter.name for parameter in self._source.parameters[len(args) :]]
        detail = "detail" not in unbound and kwargs.pop("detail", False)
        call = Call(self._source.parameters, self._bind(args, kwargs))
        if call.device is None and (why := emulation.reason()):
            raise NoDeviceError(f"a trace needs a GPU, but {why}")
        device = runtime.get_device(call.device or 0)
        writes = writes_of(self._variant)
        if detail:
            from warploom.jit.detail import DetailTracer

            checked = self._checked(args, kwargs)
            tracer: Tracer = DetailTracer(device, self._detailed, checked, writes)
        else:
            tracer = self.tracer(device, *args, **kwargs)
        with writing(writes, call.arrays):
            if call.device is not None:
                return tracer.run(call.addresses)
            with copies.on_device(device, list(call.views.values()), writes.written) as addresses:
                return tracer.run(addresses)

    def tracer(self, device: runtime.Device, /, *args: Any, **kwargs: Any) -> Tracer:
        """The instrumented launches of a call, for a tool that makes them itself."""
        from warploom.jit.tracing import Tracer

        return Tracer(device, self._instrumented, self._checked(args, kwargs))

    def grids(self, /, *args: Any, **kwargs: Any) -> list[tuple[Resources, int]]:
        """Each launch of a call in order, with its blocks on the target's chip. It needs no GPU."""
        call, kernels = self._checked(args, kwargs), self._code.kernels(self.target)
        grids = []
        for op, grid, _ in host.run(self._code.program, call.host_values).launches:
            kernel = kernels[op]
            fit = occupancy(self.target, kernel.threads, kernel.registers, kernel.shared_bytes)
            resident = fit.blocks * self.target.multiprocessors
            grids.append((kernel, limits.blocks_to_start(op, self.target, grid, resident)))
        return grids

    def _checked(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        call = Call(self._source.parameters, self._bind(args, kwargs))
        self._select(call, self.target)
        return call

    @cached_property
    def _instrumented(self) -> Instrumented:
        from warploom.jit.tracing import Instrumented

        return Instrumented(self._code)

    @cached_property
    def _detailed(self) -> Detailed:
        from warploom.jit.detail import Detailed

        return Detailed(self._code)

    def _select(self, call: Call, target: Target) -> tuple[Variant, Code]:
        if (problem := self._variant.violation(call)) and not self._is_code_for(call):
            problem = self._variant.violation_of(self._code, call) or problem
            raise ArgumentError(problem, hint="compile the kernel for these arguments")
        self._variant.check_call(call)
        return self._variant, self._code

    def _is_code_for(self, call: Call) -> bool:
        """Whether only divisors differ, and the call's own would have led to the same program."""
        if self._variant.violation(call, divisors=False):
            return False
        context = self._code.context
        try:
            own = self._source.variant(call).code_for(context.sizes, context.schedule, self.target)
        except WarploomError:
            return False
        return own.text == self._code.text

    def _without_gpu(self, call: Call, why: str) -> None:
        raise NoDeviceError(f"the binary needs a GPU, but {why}", hint="use .emulate(...)")
