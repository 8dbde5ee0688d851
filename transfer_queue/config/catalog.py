"""The declared settings as a flat list, for the code that merges, compares or prints them all alike."""

import functools
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from transfer_queue.config.settings import DEFAULTS, Kind


@dataclass
class Setting:
    """What the declaration says of one setting."""

    path: str  # such as "backend.SimpleStorage.replicas"
    default: Any
    meaning: str = ""
    kind: Kind | None = None

    def is_in(self, config: Mapping[str, Any]) -> bool:
        """Tells whether these nested dicts mention the setting, even as None."""
        group: Any = config
        for key in self.path.split("."):
            if not group or key not in group:
                return False
            group = group[key]
        return True

    def value_in(self, config: Mapping[str, Any]) -> Any:
        """Returns the setting's value in these nested dicts, or None if they lack it."""
        if not self.is_in(config):
            return None
        value: Any = config
        for key in self.path.split("."):
            value = value[key]
        return value


@functools.cache
def declared() -> dict[str, Setting]:
    """Returns every setting by its path, in the order of the declaration. Groups are not among them."""
    return {setting.path: setting for setting in _settings_of(DEFAULTS, prefix="")}


def _settings_of(group: msgspec.Struct, prefix: str) -> Iterator[Setting]:
    for field in msgspec.structs.fields(group):
        path = prefix + field.encode_name
        default = getattr(group, field.name)
        if isinstance(default, msgspec.Struct):
            yield from _settings_of(default, prefix=f"{path}.")
            continue
        setting = Setting(path, default)
        for annotation in typing.get_args(field.type):
            if isinstance(annotation, Kind):
                setting.kind = annotation
            elif isinstance(annotation, msgspec.Meta) and annotation.description:
                setting.meaning = annotation.description
        yield setting
