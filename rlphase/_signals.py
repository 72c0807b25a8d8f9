"""Holds back Ctrl-C and SIGTERM until they can do no harm."""

import signal
import threading
from types import FrameType
from typing import Any, Self

_LEFT_HALF_DONE = "_rlphase_left_half_done"


class _Uninterrupted(threading.local):
    """A block that even a second signal waits for, because it leaves several things consistent only at its end."""

    depth = 0
    postponed: "HeldSignals | None" = None

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            vars(error)[_LEFT_HALF_DONE] = True
        self.depth -= 1
        if self.postponed is not None and not self.depth:
            held = self.postponed
            self.postponed = None
            held.deliver()


uninterrupted = _Uninterrupted()


def left_half_done(error: BaseException) -> bool:
    """Whether the error came out of the middle of an `uninterrupted` block."""
    return _LEFT_HALF_DONE in vars(error)


class HeldSignals:
    """Notes the first signal, and delivers it on exit. A second takes effect at once, or after `uninterrupted`."""

    def __init__(self, *numbers: signal.Signals) -> None:
        self.received: int | None = None
        self._numbers = numbers if threading.current_thread() is threading.main_thread() else ()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._hold()
        return self

    def _hold(self) -> None:
        for number in self._numbers:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._handlers[number] = signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        again = self.received is not None
        self.received = number
        if again and uninterrupted.depth:
            uninterrupted.postponed = self
        elif again:
            self.deliver()

    def deliver(self) -> None:
        """Passes the signal on now. Later ones still wait for `uninterrupted`, which the way out may run."""
        try:
            self._pass_on()
        finally:
            self._hold()

    def _pass_on(self) -> None:
        self._put_back()
        if self.received is not None:
            signal.raise_signal(self.received)

    def _put_back(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._put_back()
        else:
            self._pass_on()
