"""Writes `transfer_queue/config.yaml` from the declaration. Run `python -m transfer_queue.config.defaults_file`.

The store takes its defaults from the declaration. The file is for people to read, and for programs such as NeMo-RL
that merge their own settings over it. A test fails if it is out of date.
"""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import yaml

from transfer_queue.config.catalog import declared
from transfer_queue.config.settings import Config, packaged

PATH = Path(__file__).parents[1] / "config.yaml"

_WIDTH = 120
_HEADING = """\
# The defaults of every setting. `tq.init(conf)` and `tqctl up` merge theirs over these.
# `python -m transfer_queue.config.defaults_file` writes this file from transfer_queue/config/settings.py.
"""


def render() -> str:
    """Returns the text that the file should have."""
    paragraphs = [_HEADING]
    for name, default in packaged().items():
        paragraphs.append("".join(_lines({name: default}, prefix="", indent="")))
    return "\n".join(paragraphs)


def _lines(group: Config, prefix: str, indent: str) -> Iterator[str]:
    for name, default in group.items():
        setting = declared().get(prefix + name)
        if setting is None:  # It is a group.
            yield f"{indent}{name}:\n"
            yield from _lines(default, prefix=f"{prefix}{name}.", indent=indent + "  ")
            continue
        for line in textwrap.wrap(setting.meaning, _WIDTH - len(f"{indent}# ")):
            yield f"{indent}# {line}\n"
        yield textwrap.indent(yaml.safe_dump({name: default}), indent)


if __name__ == "__main__":
    PATH.write_text(render(), encoding="utf-8")
