"""scripts/testnet --hosts 3 .venv/bin/python -m scripts.chaos [--faults 200] [--seed 7] [KEY=VALUE ...]

A store runs on a Ray cluster of three hosts, with its default settings unless others are given. Clients on each host
put, get, clear, take, consume and save checkpoints, with blocking calls and with async ones that they often cancel.
Meanwhile units, the controller and clients are killed or stopped, units are drained, links are cut, and hosts other
than Ray's head die. There is one fault at a time, and the store must be healthy again before the next. The seed fixes
the faults and each client's choices, but not their timing.

The exit status is 1 if the checker finds a violation; the histories and logs are then kept.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from scripts.chaos.bugs import BUGS
from scripts.chaos.plan import KINDS, LENGTHS
from transfer_queue.admin import read_settings
from transfer_queue.config import checked
from transfer_queue.config.settings import Settings
from transfer_queue.errors import ConfigError

# This is less memory than the rows need.
_SPILLING = ["backend.SimpleStorage.memory_per_host=24MiB", "backend.SimpleStorage.ssd_offload.enabled=true"]


@dataclass
class Options:
    pairs: list[str]
    settings: Settings
    faults: int
    seed: int
    kinds: Sequence[str] | None
    lengths: Sequence[float]
    head_cpus: int
    pause: float
    plant: list[str]


def parse_options(arguments: Sequence[str] | None = None) -> Options:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("pairs", nargs="*", metavar="KEY=VALUE", help="settings of the store")
    parser.add_argument("--faults", type=int, default=10, help="how many (default: 10)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spill", action="store_true", help="give the store so little memory that it spills")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, help="of the faults (default: a mix of them all)")
    parser.add_argument("--lengths", nargs="+", type=float, default=LENGTHS, help="of the faults, in seconds")
    parser.add_argument("--head-cpus", type=int, default=1, help="with 0, Ray's head has no unit (default: 1)")
    parser.add_argument("--pause", type=float, default=0.05, help="a client's mean rest between calls, in seconds")
    parser.add_argument("--plant", nargs="+", choices=BUGS, default=[], help="bugs for the checker to find")
    given = vars(parser.parse_args(arguments))
    if given.pop("spill"):
        given["pairs"] = [*_SPILLING, *given["pairs"]]
    try:
        settings = checked(read_settings(pairs=given["pairs"]))
    except ConfigError as error:
        parser.error(str(error))
    return Options(settings=settings, **given)
