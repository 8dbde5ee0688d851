"""The decoders for JSON in a user's files. They refuse an object that has a name twice, as a value would be lost."""

import json
from collections import Counter
from typing import Any


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        repeated = min(name for name, count in counts.items() if count > 1)
        raise ValueError(f"an object has {repeated!r:.80} twice")
    return members


decoder = json.JSONDecoder(object_pairs_hook=_object_of)

# This one gives each number as the text that the file has for it, such as "3.10".
spelling_decoder = json.JSONDecoder(object_pairs_hook=_object_of, parse_float=str, parse_int=str, parse_constant=str)
