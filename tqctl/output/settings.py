"""Settings by the dotted names that `tqctl up` takes."""

from typing import Any


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns `{"metrics": {"port": 0}}` into `{"metrics.port": 0}`. An empty dict counts as a value."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat
