"""Runs calls in processes of their own, and interrupts each of them exactly once.

A second signal would cut a run's last checkpoint short. So workers take no signals from outside, where they might get
both the terminal's and ours, and are asked through their pipe.
"""

import _thread
import contextlib
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from rlphase.cli._messages import explained, import_with_tensorflow

_SECONDS_BETWEEN_LOOKS = 0.1


def run(
    function: str, calls: Mapping[int, tuple[Any, ...]], jobs: int, stop: Callable[[], bool]
) -> Generator[tuple[int, str, Any], None, None]:
    """Calls `function(*arguments, report)` for each key, `jobs` at a time.

    Args:
        function: as module:name, so that a worker is deaf to signals before it spends seconds on imports.
        calls: the arguments by key.
        jobs: the most processes at once.
        stop: once it is true, no more calls start, and the running ones are interrupted and waited for.

    Yields:
        The key, the kind of news and its content. The kinds are "started", "report" for what the function gives to
        `report`, "warning", and at last "result" or "error".
    """
    context = multiprocessing.get_context("spawn")  # TensorFlow does not survive a fork.
    waiting = list(calls)
    running: dict[Connection, tuple[int, Any]] = {}
    has_asked_to_stop = False
    try:
        while running or (waiting and not stop()):
            if not stop() and waiting and len(running) < jobs:
                key = waiting.pop(0)
                ours, theirs = context.Pipe()
                process = context.Process(target=_work, args=(function, theirs))
                process.start()
                theirs.close()
                ours.send(calls[key])
                running[cast(Connection, ours)] = key, process
                yield key, "started", None
            if stop() and not has_asked_to_stop:
                has_asked_to_stop = True
                for pipe in running:
                    with contextlib.suppress(OSError):  # It has just ended.
                        pipe.send("stop")
            for pipe in cast(list[Connection], wait(running, _SECONDS_BETWEEN_LOOKS)):
                yield from _news(pipe, running)
    finally:  # After a second signal. The checkpoints are written atomically, so the earlier ones stay.
        for _, process in running.values():
            process.kill()


def _news(pipe: Connection, running: dict[Connection, tuple[int, Any]]) -> Iterator[tuple[int, str, Any]]:
    key, process = running[pipe]
    try:
        kind, content = pipe.recv()
    except (EOFError, OSError):
        process.join()
        pipe.close()
        del running[pipe]
        if process.exitcode:
            yield key, "error", f"Its process ended with status {process.exitcode}. Memory may have run out."
    else:
        yield key, kind, content


def _work(function: str, pipe: Connection) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def send(kind: str, content: Any) -> None:
        with contextlib.suppress(OSError):  # The parent is gone, and this process is about to be interrupted.
            pipe.send((kind, content))

    def interrupt_when_asked() -> None:
        with contextlib.suppress(EOFError, OSError):  # The end of the parent counts as asking.
            pipe.recv()
        _thread.interrupt_main()

    module, _, name = function.partition(":")
    try:
        work = getattr(import_with_tensorflow(module), name)
        arguments = pipe.recv()
        warnings.showwarning = lambda message, *_, **__: send("warning", str(message))
        threading.Thread(target=interrupt_when_asked, daemon=True).start()
        send("result", work(*arguments, lambda content: send("report", content)))
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", ()):  # They say if no checkpoint could be written.
            send("warning", note)
    except Exception as error:
        send("error", explained(error))
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
