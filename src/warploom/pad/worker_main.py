"""The worker's side: pickled jobs on standard input, and their results on standard output."""

from __future__ import annotations

import os
import pickle
import resource
import signal
import sys
import traceback
from typing import Any

from warploom.errors import LimitError, ToolError, WarploomError


def serve(memory_bytes: int, seconds: float) -> None:
    # The user's code may read and print, so the pipes move out of its way.
    jobs, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
    allowed = memory_bytes if ceiling == resource.RLIM_INFINITY else min(memory_bytes, ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed, allowed))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while jobs.peek(1):
        function, arguments, keywords = pickle.load(jobs)
        signal.alarm(int(seconds) + 5)  # Should the server be killed, no loop outlives it for long.
        reply: tuple[bool, Any]
        try:
            reply = True, function(*arguments, **keywords)
        except WarploomError as error:
            reply = False, error
        except MemoryError:
            reply = False, LimitError(f"the job needs more than {allowed // 2**20:,} MiB of memory")
        except Exception as error:
            traceback.print_exc()
            reply = False, ToolError(f"Warploom failed with {type(error).__name__}: {error}")
        signal.alarm(0)
        data = pickle.dumps(reply)
        replies.write(len(data).to_bytes(8) + data)
        replies.flush()


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]))
