"""A local worker: pickled cases come in on standard input, and their outcomes go out."""

import os
import pickle
import sys
import traceback
from queue import SimpleQueue
from threading import Thread

from rackfabric.studies.cases import Case


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not land among the answers.
    cases: SimpleQueue[Case] = SimpleQueue()

    def listen() -> None:
        # The pipe closes whenever the parent exits, even by SIGKILL. Exit then, even in the middle of a case.
        try:
            while True:
                cases.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    Thread(target=listen, daemon=True).start()
    answer: object = "ready"
    while True:
        try:
            answers.write(pickle.dumps(answer))
            answers.flush()
        except OSError:
            os._exit(0)
        try:
            answer = cases.get().run()
        except MemoryError:
            answer = MemoryError()
        except Exception:
            answer = RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
