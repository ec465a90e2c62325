"""A local worker's process. It reads pickles from standard input, and writes them to standard output."""

import os
import pickle
import sys
from queue import SimpleQueue
from threading import Thread
from typing import Any


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    # A model's own prints must not get into the replies.
    os.dup2(2, 1)
    from fewpixels.runs.executors.brief import RemoteWorker

    requests: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            # However the driver ends, its end of the pipe closes, and no worker is left behind.
            os._exit(0)

    def reply(message: object) -> None:
        try:
            pickle.dump(message, replies)
            replies.flush()
        except BrokenPipeError:
            os._exit(0)

    Thread(target=listen, daemon=True).start()
    brief, device = requests.get()
    worker = RemoteWorker(brief, device, lambda number, done: reply((number, done)))
    while True:
        reply(worker.outcome(*requests.get()))


if __name__ == "__main__":
    main()
