"""Reading a setting that is an amount of memory, such as 512MiB or 64GB."""

import re

from transfer_queue.errors import ConfigError
from transfer_queue.protocol.limits import EXTENT_BYTES

MIB = 2**20

_LEAST_BYTES = 2 * EXTENT_BYTES
_SIZE = re.compile(r"\s*(?P<number>\d+(?:\.\d+)?)\s*(?P<prefix>[kmgt]i?|)b?\s*")
_MULTIPLIERS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


def parse_bytes(size: int | str, setting: str) -> int:
    """Returns the size in bytes. `setting` is the name by which an error speaks of it."""
    match = _SIZE.fullmatch(str(size).lower())
    if match is None:
        raise ConfigError(f"{setting} must be a size such as 512MiB or 64GiB, not {size!r}")
    nbytes = int(float(match["number"]) * _MULTIPLIERS[match["prefix"]])
    if nbytes < _LEAST_BYTES:
        raise ConfigError(f"{setting} must be at least {_LEAST_BYTES // MIB}MiB, not {size!r}")
    return nbytes
