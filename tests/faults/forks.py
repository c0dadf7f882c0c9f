"""Running a function in a forked process, which a test may limit or kill."""

import multiprocessing
import warnings

FORK = multiprocessing.get_context("fork")
PATIENCE = 120


class Fork:
    def __init__(self, function, *arguments):
        def run():
            try:
                theirs.send(function(*arguments))
            except Exception as error:
                theirs.send(error)

        self.connection, theirs = FORK.Pipe()
        self.process = FORK.Process(target=run)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.process.start()
        theirs.close()

    def result(self, scale=1):
        """What the function returned or raised, or the exit status if the process died first."""
        try:
            assert self.connection.poll(scale * PATIENCE), "the process hangs"
            answer = self.connection.recv()
        except EOFError:
            self.process.join(PATIENCE)
            return self.process.exitcode
        finally:
            self.process.kill()
            self.process.join(PATIENCE)
        if isinstance(answer, Exception):
            raise answer
        return answer
