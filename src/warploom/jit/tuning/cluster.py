"""A Dask cluster as the executor of a search."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

from warploom.errors import ToolError
from warploom.jit.tuning.problem import Problem

__all__ = ["Cluster"]

CONNECT_SECONDS = 10


class Cluster(Executor):
    """Dask's own executor would send a problem's data with every task. This sends it once."""

    def __init__(self, client: Any) -> None:
        self._client, self._executor = client, client.get_executor(pure=False)
        self._sent: dict[Problem, object] = {}

    @property
    def threads(self) -> int:
        return int(sum(self._client.nthreads().values()))

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        shared = [self._shared(x) if isinstance(x, Problem) else x for x in args]
        future: Future[Any] = self._executor.submit(function, *shared, **kwargs)
        return future

    def _shared(self, problem: Problem) -> object:
        if problem not in self._sent:
            self._sent[problem] = self._client.scatter(problem, broadcast=True, hash=False)
        return self._sent[problem]


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    try:
        import distributed
    except ImportError:
        hint = "run `pip install 'warploom[dask]'`"
        raise ToolError("a scheduler needs Dask, which is not installed", hint=hint) from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ToolError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        cluster = Cluster(client)
        if not cluster.threads:
            hint = "start one for each GPU with `dask worker`"
            raise ToolError(f"the scheduler at {address} has no workers", hint=hint)
        try:
            yield cluster
        except (distributed.KilledWorker, distributed.CancelledError, OSError) as error:
            hint = "run the command again, and the search resumes"
            raise ToolError(f"the cluster at {address} failed: {error}", hint=hint) from None
