"""A local worker's process. It reads pickles from standard input, and writes them to standard output."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import Any


def main() -> None:
    # The model's own code must neither read the requests nor print into the replies.
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    from fewpixels.runs.executors.worker_spec import RemoteWorker

    requests: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        while True:
            requests.put(pickle.load(incoming))

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    def serve() -> None:
        brief, device = requests.get()
        worker = RemoteWorker(brief, device, lambda number, done: reply((number, done)))
        while True:
            reply(worker.outcome(*requests.get()))

    Thread(target=_until_it_ends, args=[listen], daemon=True).start()
    _until_it_ends(serve)


def _until_it_ends(loop: Callable[[], None]) -> None:
    """Then the process ends at once, whatever its other thread is doing."""
    try:
        loop()
    except (EOFError, OSError):
        # However the driver ends, its pipes close, and no worker is left behind.
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


if __name__ == "__main__":
    main()
