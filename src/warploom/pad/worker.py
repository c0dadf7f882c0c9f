"""A process that does the pad's dangerous work, within limits, and is replaced when it fails."""

from __future__ import annotations

import asyncio
import os
import pickle
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from warploom.errors import ToolError
from warploom.files import no_scratch
from warploom.toolchain.processes import ending, python_environment

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Limits:
    seconds: float = 60.0
    """For one job."""
    memory_bytes: int = 4 * 2**30
    """For the worker, and for each tool that it starts."""
    grace_seconds: float = 1.5
    """How long a job that nobody waits for may hold up the next, to spare a warm process."""


class Worker:
    """Runs one job at a time. A job is a function that can be imported, with its arguments."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._lock = limits, asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._job: asyncio.Task[tuple[bool, Any]] | None = None
        self._directory = ""

    async def call(
        self,
        function: Callable[Arguments, Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """A crash or a job that takes too long is a `ToolError`."""
        async with self._lock:
            if (
                self._job
                and not (await asyncio.wait([self._job], timeout=self._limits.grace_seconds))[0]
            ):
                await self.stop()
            self._job = asyncio.create_task(
                self._exchange(pickle.dumps((function, arguments, keywords)))
            )
            succeeded, reply = await asyncio.shield(self._job)
        if not succeeded:
            raise reply
        result: Result = reply
        return result

    async def stop(self) -> None:
        """End the process, with the tools that it started and the files that they left."""
        job, self._job = self._job, None
        if job:
            job.cancel()
            await asyncio.wait([job])
        await self._end_process()

    async def _exchange(self, job: bytes) -> tuple[bool, Any]:
        if self._process and self._process.returncode is not None:
            await self._end_process()
        process = self._process = self._process or await self._start()
        assert process.stdin and process.stdout
        try:
            async with asyncio.timeout(self._limits.seconds):
                process.stdin.write(job)
                await process.stdin.drain()
                length = int.from_bytes(await process.stdout.readexactly(8))
                reply: tuple[bool, Any] = pickle.loads(await process.stdout.readexactly(length))
                return reply
        except TimeoutError:
            await self._end_process()
            problem = f"stopped after the limit of {self._limits.seconds:g} s"
            return False, ToolError(problem, hint="look for a loop that never ends")
        except (asyncio.IncompleteReadError, ConnectionError):
            problem = f"the worker crashed ({ending(await self._end_process())})"
            return False, ToolError(problem, hint="a new one takes its place")

    async def _start(self) -> asyncio.subprocess.Process:
        try:
            self._directory = tempfile.mkdtemp(prefix="warploom-pad-")
        except OSError as error:
            raise no_scratch(error) from None
        environment = python_environment(
            TMPDIR=self._directory,
            WARPLOOM_CACHE_DIR=self._directory,
            WARPLOOM_TUNING_DIR=self._directory,  # What is shown and run has the page's schedule.
            OPENBLAS_NUM_THREADS="1",
        )
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "warploom.pad.worker_main"),
            *(str(self._limits.memory_bytes), str(self._limits.seconds)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )

    async def _end_process(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        try:
            return await process.wait()
        finally:
            shutil.rmtree(self._directory, ignore_errors=True)
