"""Holds back Ctrl-C and SIGTERM until training is between two steps."""

import signal
import threading
from types import FrameType
from typing import Any


class HeldSignals:
    """Notes the first signal, and delivers it on exit. A second one takes effect at once."""

    def __init__(self, *numbers: signal.Signals) -> None:
        self.received: int | None = None
        self._numbers = numbers if threading.current_thread() is threading.main_thread() else ()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "HeldSignals":
        for number in self._numbers:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        self._put_back()

    def _put_back(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._put_back()
        if self.received is not None and kind is not KeyboardInterrupt:
            signal.raise_signal(self.received)
