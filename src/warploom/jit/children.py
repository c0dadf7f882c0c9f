"""Python processes that run functions for this one, and that may crash or hang without harm.

`ProcessPoolExecutor` will not do. It cannot end one task that hangs, one crash breaks all its
workers, it runs the user's script again in each, and Dask's workers may not start it.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

from warploom.errors import ToolError, WarploomError
from warploom.files import reason
from warploom.toolchain.processes import ending, open_log, python_environment, read_log

Result = TypeVar("Result")
_START = f"import sys; from {__name__} import serve; serve(int(sys.argv[1]))"


class ChildLostError(ToolError):
    """A process died, or was ended because it took too long."""

    hung = False


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Child:
    """One process, for one thread at a time. It keeps its state from call to call."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._log, self._parent = open_log(), os.getpid()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=python_environment(OMP_NUM_THREADS="1"),
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        except OSError as error:
            raise ToolError(f"cannot start a process: {reason(error)}") from None
        finally:
            theirs.close()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., Result], *arguments: object, timeout: float) -> Result:
        """Call an importable function there. A `WarploomError` that it raises is raised here."""
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                self.stop()
                error = ChildLostError(f"it did not finish within {timeout:.3g} s")
                error.hung = True
                raise error
            answer: Result | WarploomError = self._connection.recv()
        except (EOFError, OSError):
            raise ChildLostError(self._last_words()) from None
        except KeyboardInterrupt:
            self.stop()  # Or the next call would get this one's answer.
            raise
        if isinstance(answer, WarploomError):
            raise answer
        return answer

    def stop(self) -> None:
        """End the process and the tools that it runs. Any thread may do this, but no fork."""
        if self._process.returncode is None and os.getpid() == self._parent:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def __del__(self) -> None:
        with suppress(AttributeError):  # The process may never have started.
            self.stop()
            for end in (self._process.stdin, self._connection, self._log):
                if end:
                    end.close()

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)
        self.stop()
        cause = f"its process ended ({ending(self._process.returncode)})"
        return ": ".join([cause, *read_log(self._log).splitlines()[-1:]])


class Children:
    """As many processes as there are threads that call at once."""

    def __init__(self) -> None:
        self._all: list[Child] = []
        self._idle: list[Child] = []
        self._lock, self._closed = threading.Lock(), False

    def call(self, function: Callable[..., Result], *arguments: object, timeout: float) -> Result:
        child = self.take()
        try:
            return child.call(function, *arguments, timeout=timeout)
        finally:
            self._idle.append(child)

    def take(self) -> Child:
        """A process that no other thread will be given."""
        with self._lock:
            if self._closed:
                raise ChildLostError("the work was called off")
            while self._idle:
                if (child := self._idle.pop()).alive:
                    return child
                self._all.remove(child)
            self._all.append(Child())
            return self._all[-1]

    def close(self) -> None:
        """End every process, busy or not."""
        with self._lock:
            self._closed = True
        for child in self._all:
            child.stop()


def serve(descriptor: int) -> None:
    """The child's side. Any error but one of ours ends it, with its last line as the reason."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    while True:
        function, arguments = connection.recv()
        try:
            answer = function(*arguments)
        except WarploomError as error:
            answer = error
        connection.send(answer)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)
