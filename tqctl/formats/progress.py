"""How a format tells the progress bar how far it has got in one file."""

from collections.abc import Callable

# It takes the share of the file that is done, from 0 to 1.
Progress = Callable[[float], None]


def no_progress(share: float) -> None:
    """Stands in for a `Progress` where a pass over the file should not move the bar."""


def part_of(progress: Progress, start: float, stop: float) -> Progress:
    """Returns a `Progress` for one of several passes over a file. That pass moves the bar from `start` to `stop`."""

    def report(share: float) -> None:
        progress(start + share * (stop - start))

    return report
