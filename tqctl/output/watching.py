"""Showing a result again and again, for `--watch` and `tqctl top`."""

import contextlib
import itertools
import os
import select
import termios
import time
import tty
from collections.abc import Callable, Iterator
from typing import TypeVar

from tqctl.options import shared
from tqctl.output import printer

T = TypeVar("T")
View = Callable[[T], printer.Parts]

_STDIN = 0
_MOST_KEY_BYTES = 64  # enough for the escape sequence of any one key


def show_or_watch(fetch: Callable[[], T], view: View[T], watching: bool) -> T:
    """Gives the last result that it showed."""
    if watching:
        return watch(fetch, view)
    result = fetch()
    printer.show(result, view)
    return result


def watch(fetch: Callable[[], T], view: View[T], interval: float = 1.0, frames: int | None = None) -> T:
    """Redraws a terminal until q is pressed. In a pipe, or for a number of frames, each follows the one before."""
    if frames is None and not shared.wants_json and printer.is_terminal():
        return _watch_screen(fetch, view, interval)
    for frame in itertools.count(1):
        result = fetch()
        printer.show(result, view)
        if frame == frames:
            break
        if not shared.wants_json:
            printer.write("\n")
        time.sleep(interval)
    return result


def _watch_screen(fetch: Callable[[], T], view: View[T], interval: float) -> T:
    from rich.live import Live

    result = fetch()
    with _keyboard() as keyboard, Live(console=printer.console(), screen=True, auto_refresh=False) as live:
        while True:
            live.update(printer.page(view(result)), refresh=True)
            if _wants_to_quit(keyboard, interval):
                return result
            result = fetch()


def _wants_to_quit(keyboard: list[int], timeout: float) -> bool:
    """Waits for a key. The end of input counts as q."""
    readable, _, _ = select.select(keyboard, [], [], timeout)
    if not readable:
        return False
    first_byte = os.read(readable[0], _MOST_KEY_BYTES)[:1]
    return first_byte in (b"q", b"Q", b"")


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Gives a list with the descriptor from which single keys can be read, or an empty one if there is no terminal."""
    if not os.isatty(_STDIN):
        yield []
        return
    before = termios.tcgetattr(_STDIN)
    try:
        tty.setcbreak(_STDIN)
        yield [_STDIN]
    finally:
        termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)
