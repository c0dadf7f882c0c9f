"""The process that runs LLVM, which answers an error by ending whatever process it is in."""

from __future__ import annotations

import atexit
import marshal
import os
import subprocess
import sys
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

from warploom.errors import ToolError


def find_llvmlite() -> Path:
    """The `__init__.py` of llvmlite, which this process never imports."""
    spec = find_spec("llvmlite")
    if spec is None or spec.origin is None:
        raise ToolError("cannot find LLVM", hint="run `pip install 'llvmlite>=0.50'`")
    return Path(spec.origin)


class _Process:
    """One running `worker_main.py`. Its pipes are unbuffered, so a fork inherits no stray bytes."""

    def __init__(self) -> None:
        script = Path(__file__).with_name("worker_main.py")
        command = [sys.executable, "-I", "-S", str(script), str(find_llvmlite().parent.parent)]
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.child = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
        assert self.child.stdin and self.child.stdout
        self.requests, self.replies = self.child.stdin, self.child.stdout

    def ask(self, request: tuple[str | bool, ...]) -> tuple[bool, str]:
        """Whether LLVM succeeded, and the assembly or its complaint."""
        unsent = memoryview(marshal.dumps(request))
        try:
            while unsent:
                unsent = unsent[self.requests.write(unsent) :]
            length = int.from_bytes(self._receive(8))
            reply: tuple[bool, str] = marshal.loads(self._receive(length))
        except (EOFError, BrokenPipeError):
            status = self.child.wait()
            self.log.seek(0)
            last_words = self.log.read().decode(errors="replace").strip()
            return False, last_words or f"its process ended with status {status}"
        return reply

    def _receive(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            if not (piece := self.replies.read(length - len(data))):
                raise EOFError
            data += piece
        return data

    def close(self) -> None:
        for file in (self.requests, self.replies, self.log):
            file.close()


class Worker:
    """Keeps one process alive, and lets one thread at a time use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: _Process | None = None

    def warm_up(self) -> None:
        """Start LLVM without waiting for it, so that it loads while the passes run."""
        if self._lock.acquire(blocking=False):
            try:
                self._running()
            finally:
                self._lock.release()

    def compile_llvm(
        self, llvm: str, triple: str, processor: str, features: str, optimise: bool = False
    ) -> str:
        """LLVM IR as the target's assembly. The code generator's own passes always run."""
        with self._lock:
            process = self._running()
            try:
                succeeded, text = process.ask((llvm, triple, processor, features, optimise))
            except BaseException:
                self.stop()  # Or the next request would get this one's reply.
                raise
        if not succeeded:
            raise ToolError(f"LLVM failed for {processor}: {text}")
        return text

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
        self._process = self._process or _Process()
        return self._process


_WORKER = Worker()
atexit.register(_WORKER.stop)
os.register_at_fork(after_in_child=_WORKER.disown)
warm_up, compile_llvm = _WORKER.warm_up, _WORKER.compile_llvm
