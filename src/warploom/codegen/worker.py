"""The processes that run LLVM and MLIR, which answer an error by ending the process they are in."""

from __future__ import annotations

import atexit
import marshal
import os
import select
import signal
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from warploom.errors import ToolError
from warploom.files import reason
from warploom.toolchain.processes import ending, open_log, read_log

PATIENCE_SECONDS = 300.0
"""How long a process may be silent while it has work."""

_PACKAGES = {
    "LLVM": ("llvmlite", "run `pip install 'llvmlite>=0.50'`"),
    "MLIR": ("mlir", "install the extra: `pip install 'warploom[mlir]'`"),
}


def find_package(tool: str) -> Path:
    """The directory of the package that holds LLVM or MLIR, which this process never imports."""
    name, hint = _PACKAGES[tool]
    spec = find_spec(name)
    for place in (spec and spec.submodule_search_locations) or ():
        if any(Path(place, part).is_dir() for part in ("binding", "_mlir_libs")):
            return Path(place)
    raise ToolError(f"cannot find {tool}", hint=hint)


class _Process:
    """One running `worker_main.py`. Its pipes are unbuffered, so a fork inherits no stray bytes."""

    def __init__(self, tool: str) -> None:
        script = Path(__file__).with_name("worker_main.py")
        command = [sys.executable, "-I", "-S", str(script), tool, str(find_package(tool).parent)]
        self.log = open_log()
        try:
            self.child = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        except OSError as error:
            self.log.close()
            raise ToolError(f"cannot start a process for {tool}: {reason(error)}") from None
        assert self.child.stdin and self.child.stdout
        self.requests, self.replies = self.child.stdin, self.child.stdout
        os.set_blocking(self.requests.fileno(), False)

    def ask(self, request: tuple[Any, ...]) -> tuple[bool, Any]:
        """Whether the tool succeeded, and its answer or its complaint."""
        unsent = memoryview(marshal.dumps(request))
        try:
            while unsent:
                _await(self.requests, select.POLLOUT)
                unsent = unsent[self.requests.write(unsent) or 0 :]
            length = int.from_bytes(self._receive(8))
            reply: tuple[bool, Any] = marshal.loads(self._receive(length))
        except (EOFError, BrokenPipeError):
            status = self.child.wait()
            return False, read_log(self.log) or f"its process ended ({ending(status)})"
        return reply

    @property
    def was_killed(self) -> bool:
        """By someone else, which is no fault of the request's."""
        return self.child.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    def _receive(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            _await(self.replies, select.POLLIN)
            if not (piece := self.replies.read(length - len(data))):
                raise EOFError
            data += piece
        return data

    def close(self) -> None:
        for file in (self.requests, self.replies, self.log):
            file.close()


def _await(pipe: IO[bytes], event: int) -> None:
    poll = select.poll()
    poll.register(pipe, event)
    if not poll.poll(1000 * PATIENCE_SECONDS):
        raise TimeoutError


class Worker:
    """Keeps one process alive, and lets one thread at a time use it."""

    def __init__(self, tool: str) -> None:
        self._tool, self._lock = tool, threading.Lock()
        self._process: _Process | None = None
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self.disown)

    def warm_up(self) -> None:
        """Start the tool without waiting for it, so that it loads while the passes run."""
        if self._lock.acquire(blocking=False):
            try:
                self._running()
            finally:
                self._lock.release()

    def ask(self, subject: str, *request: object) -> Any:
        """The tool's answer. `subject` is for the error."""
        with self._lock:
            process = self._running()
            try:
                succeeded, answer = process.ask(request)
                if process.was_killed:
                    succeeded, answer = self._running().ask(request)
            except TimeoutError:
                self.stop()
                succeeded, answer = False, f"it did not answer within {PATIENCE_SECONDS:g} s"
            except BaseException:
                self.stop()  # Or the next request would get this one's reply.
                raise
        if not succeeded:
            raise ToolError(f"{self._tool} failed for {subject}: {answer}")
        return answer

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.child.kill()
            process.child.wait()
            process.close()

    def disown(self) -> None:
        """In the child of a fork, leave the process and the lock to the parent."""
        process, self._process, self._lock = self._process, None, threading.Lock()
        if process:
            process.child.returncode = 0
            process.close()

    def _running(self) -> _Process:
        if self._process and self._process.child.poll() is not None:
            self.stop()
        self._process = self._process or _Process(self._tool)
        return self._process


_LLVM, _MLIR = Worker("LLVM"), Worker("MLIR")
warm_up = _LLVM.warm_up


def compile_llvm(
    llvm: str,
    triple: str,
    processor: str,
    features: str,
    optimise: bool = False,
    assemble: bool = False,
) -> tuple[str, bytes]:
    """The target's assembly, and on request its object file. `optimise` runs the optimiser."""
    assembly, code = _LLVM.ask(processor, llvm, triple, processor, features, optimise, assemble)
    return assembly, code


def run_mlir(module: str, pipelines: list[str]) -> list[str]:
    """A module after each pipeline in turn, and then its one `gpu.module` as LLVM IR."""
    return list(_MLIR.ask("the module", module, pipelines))
