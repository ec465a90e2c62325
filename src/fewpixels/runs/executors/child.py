"""A local worker's process. It reads pickles from standard input, and writes them to standard output.

However the driver ends, its pipes close, and then this process ends too. So no worker is left behind.
"""

import errno
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

# On Windows, writing to a closed pipe gives EINVAL.
_CLOSED_PIPE = (errno.EPIPE, errno.EINVAL)


def main() -> None:
    # The model's own code must neither read the requests nor print into the replies.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    from fewpixels.runs.executors.worker_spec import RemoteWorker

    requests: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        # The pipe has closed between two requests, or in the middle of one.
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(incoming))

    def reply(message: object) -> None:
        try:
            pickle.dump(message, outgoing)
            outgoing.flush()
        except OSError as error:
            if error.errno in _CLOSED_PIPE:
                os._exit(0)
            raise

    def serve() -> None:
        spec, device = requests.get()
        worker = RemoteWorker(spec, device, lambda number, done: reply((number, done)))
        while True:
            reply(worker.outcome(*requests.get()))

    # A thread listens, so that a closed pipe is noticed even in the middle of a shard.
    Thread(target=_run_then_exit, args=[listen], daemon=True).start()
    _run_then_exit(serve)


def _run_then_exit(loop: Callable[[], None]) -> None:
    """The process ends at once, whatever its other thread is doing."""
    try:
        loop()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
