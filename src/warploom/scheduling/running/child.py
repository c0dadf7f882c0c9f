"""A child process of the conductor. Each argument is a pipe, for which it starts a worker."""

from __future__ import annotations

import sys
import threading
from multiprocessing.connection import Connection

from warploom.scheduling.running.worker import work

if __name__ == "__main__":
    pipes = [Connection(int(descriptor)) for descriptor in sys.argv[1:]]
    workers = [threading.Thread(target=work, args=(pipe,)) for pipe in pipes]
    for worker in workers:
        worker.start()
    # Python refuses new threads, which a task host needs, once its main thread has ended.
    for worker in workers:
        worker.join()
