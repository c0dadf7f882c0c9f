"""A native loop that makes a list of C calls on time, without Python's lock.

LLVM compiles it when a process first needs it. An iteration is one call of the loop, so the
release, every launch and every reading of the clock happen with no Python in between.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warploom.errors import WarploomError

SPIN_NANOSECONDS = 2_000_000
"""A wait sleeps until this much is left, since the system may be late in waking a thread."""

_FUNCTION, _SOURCE, _PAUSE, _TRUTHY, _RETRY_ON, _BEFORE, _AFTER, _STATUS, _ARGUMENTS = range(9)
_MOST_ARGUMENTS = 4
_NAP_MICROSECONDS = 200
_WIDTH = _ARGUMENTS + _MOST_ARGUMENTS


def _field(name: str, column: int) -> str:
    return (
        f"%{name}.at = getelementptr [{_WIDTH} x i64], ptr %steps, i64 %index, i64 {column}\n"
        f"  %{name} = load i64, ptr %{name}.at"
    )


_LLVM = f"""
declare i32 @clock_gettime(i32, ptr)
declare i32 @usleep(i32)

define internal i64 @now() {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC_RAW}, ptr %time)
  %seconds = load i64, ptr %time
  %rest.at = getelementptr i64, ptr %time, i64 1
  %rest = load i64, ptr %rest.at
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %rest
  ret i64 %sum
}}

define internal i64 @wait_until(i64 %deadline) {{
  br label %look
look:
  %time = call i64 @now()
  %left = sub i64 %deadline, %time
  %due = icmp sle i64 %left, 0
  br i1 %due, label %done, label %early
early:
  %far = icmp sgt i64 %left, {SPIN_NANOSECONDS}
  br i1 %far, label %nap, label %look
nap:
  call i32 @usleep(i32 {_NAP_MICROSECONDS})
  br label %look
done:
  ret i64 %time
}}

; Gives the index of the step that failed, or else the count.
define i64 @run(ptr %steps, i64 %count, i64 %release) {{
entry:
  %released = call i64 @wait_until(i64 %release)
  br label %test
test:
  %index = phi i64 [0, %entry], [%next, %judge]
  %last = phi i64 [%released, %entry], [%end, %judge]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %step, label %done
step:
  {_field("function", _FUNCTION)}
  {_field("source", _SOURCE)}
  {_field("pause", _PAUSE)}
  {_field("truthy", _TRUTHY)}
  {_field("retry_on", _RETRY_ON)}
  {_field("before", _BEFORE)}
  {_field("after", _AFTER)}
  {_field("status", _STATUS)}
  {_field("a", _ARGUMENTS)}
  {_field("b", _ARGUMENTS + 1)}
  {_field("c", _ARGUMENTS + 2)}
  {_field("d", _ARGUMENTS + 3)}
  %deadline = add i64 %last, %pause
  %start = call i64 @wait_until(i64 %deadline)
  %idle = icmp eq i64 %function, 0
  br i1 %idle, label %judge, label %call
call:
  %direct = icmp eq i64 %source, 0
  %elsewhere = inttoptr i64 %source to ptr
  %first.at = select i1 %direct, ptr %a.at, ptr %elsewhere
  %first = load i64, ptr %first.at
  %callee = inttoptr i64 %function to ptr
  %returned = call i32 %callee(i64 %first, i64 %b, i64 %c, i64 %d)
  %finished = call i64 @now()
  %retry_status = trunc i64 %retry_on to i32
  %matches = icmp eq i32 %returned, %retry_status
  %retries = icmp ne i64 %retry_on, 0
  %again = and i1 %matches, %retries
  br i1 %again, label %nap, label %judge
nap:
  call i32 @usleep(i32 {_NAP_MICROSECONDS})
  br label %call
judge:
  %result = phi i32 [0, %step], [%returned, %call]
  %end = phi i64 [%start, %step], [%finished, %call]
  %wide = sext i32 %result to i64
  store i64 %start, ptr %before.at
  store i64 %end, ptr %after.at
  store i64 %wide, ptr %status.at
  %next = add i64 %index, 1
  %nonzero = icmp ne i32 %result, 0
  %wanted = icmp ne i64 %truthy, 0
  %good = icmp eq i1 %nonzero, %wanted
  br i1 %good, label %test, label %done
done:
  ret i64 %index
}}

define i32 @walk(ptr %ring, i64 %loads) {{
entry:
  br label %again
again:
  %made = phi i64 [0, %entry], [%one_more, %again]
  %place = phi i64 [0, %entry], [%following, %again]
  %place.at = getelementptr i64, ptr %ring, i64 %place
  %following = load volatile i64, ptr %place.at
  %one_more = add i64 %made, 1
  %more = icmp slt i64 %one_more, %loads
  br i1 %more, label %again, label %done
done:
  ret i32 0
}}
"""
_compiling = threading.Lock()


def now() -> int:
    """Nanoseconds on the host's clock, which the original's plugins read too."""
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)


@cache
def _engine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    for name in ("clock_gettime", "usleep"):
        binding.add_symbol(name, address_of(ctypes.CDLL(None)[name]))
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(_LLVM), machine)
    engine.finalize_object()
    return engine


def _compiled(name: str) -> int:
    with _compiling:
        return int(_engine().get_function_address(name))


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


class Step(NamedTuple):
    """A call of a C function that takes up to four integers or pointers, and gives an int.

    With no function, it only pauses and reads the clock.
    """

    function: int = 0
    arguments: tuple[int, ...] = ()
    failure: Callable[[int], BaseException] = lambda status: WarploomError(f"status {status}")
    """Makes the error from the function's result."""
    truthy: bool = False
    """Anything but 0 is success, as for a plugin. Otherwise 0 is, as for the driver."""
    pause: float = 0.0
    """Seconds from the end of the step before."""
    source: int = 0
    """If not 0, the address from which the first argument is read when its turn comes."""
    retry_on: int = 0
    """If not 0, a result after which it naps and calls again."""
    memory: object = None
    """What must stay alive for it."""


def walk(ring: int, loads: int) -> Step:
    """Dependent loads round a ring of 64-bit indices in host memory."""
    return Step(_compiled("walk"), (ring, loads))


def python_step(function: Callable[[], object]) -> Step:
    """A call back into Python, which has to wait for Python's lock."""
    raised: list[BaseException] = []

    def guarded() -> int:
        try:
            function()
        except BaseException as error:
            raised.append(error)
            return 1
        return 0

    callback = CFUNCTYPE(c_int)(guarded)
    return Step(address_of(callback), failure=lambda _: raised.pop(), memory=callback)


class Script:
    """Steps, laid out for the native loop."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._table = steps, np.zeros((len(steps), _WIDTH), np.uint64)
        for row, step in zip(self._table, steps, strict=True):
            pause = round(step.pause * 1e9)
            row[:_BEFORE] = step.function, step.source, pause, step.truthy, step.retry_on
            row[_ARGUMENTS:][: len(step.arguments)] = step.arguments
        self._run = CFUNCTYPE(c_int64, c_void_p, c_int64, c_int64)(_compiled("run"))

    def run(self, release: int = 0) -> NDArray[np.int64]:
        """Wait for the time `release`, then run. Gives the times before and after each step."""
        table = self._table.view(np.int64)
        if (stop := self._run(table.ctypes.data, len(table), release)) < len(table):
            raise self._steps[stop].failure(int(table[stop, _STATUS]))
        return table[:, [_BEFORE, _AFTER]]
