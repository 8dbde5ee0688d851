"""Builds the request that clears rows by their keys or their tags."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw

from transfer_queue.checks import as_names
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.values import encode
from transfer_queue.protocol.where import wrap_where

# The controller decodes a message whole, and for a million keys that would be a pause. So many keys go in pages.
_MOST_KEYS_UNPAGED = 4096
_KEYS_IN_A_PAGE = 1024


def clear_request(partition: str, keys: Sequence[str] | str | None, where: Mapping[Any, Any] | None) -> m.Clear:
    rows = m.Selection(partition)
    request = m.Clear([rows], wrap_where(where))
    if keys is None:
        return request
    rows.keys = as_names(keys, "key")
    if len(rows.keys) > _MOST_KEYS_UNPAGED:
        for first in range(0, len(rows.keys), _KEYS_IN_A_PAGE):
            request.key_pages.append(Raw(encode(rows.keys[first : first + _KEYS_IN_A_PAGE])))
        rows.keys = []
    return request
