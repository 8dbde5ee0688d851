"""Decodes the answers of the controller and the units."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec

from transfer_queue.protocol.messages import decode_answer
from transfer_queue.protocol.tags import leave_pickled, load_pickled


@functools.cache
def body_decoder(reply_type: Any, allow_pickle: bool) -> Callable[[Any], Any]:
    """A function that decodes an answer's body as this type. Without `allow_pickle`, pickled values stay as bytes."""
    if allow_pickle:
        return msgspec.msgpack.Decoder(reply_type, ext_hook=load_pickled).decode
    return msgspec.msgpack.Decoder(reply_type, ext_hook=leave_pickled).decode


def read_unit_answer(payload: bytes, reply_type: Any) -> Any:
    """Returns what a unit replied, or raises the error that it sent."""
    answer = decode_answer(payload)
    if answer.failure:
        raise answer.failure.error()
    return body_decoder(reply_type, False)(answer.body)
