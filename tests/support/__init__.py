"""Small tools that several test files use."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
from tensordict import TensorDict

T = TypeVar("T")


def eventually(condition: Callable[[], T], seconds: float = 30) -> T:
    """Waits for something that servers do in the background, and returns it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def numbered(first: int, count: int, width: int = 0) -> TensorDict:
    """Rows whose field `n` is their number, with `width` bytes in `blob` that follow from it."""
    numbers = torch.arange(first, first + count)
    columns = {"n": numbers}
    if width:
        columns["blob"] = numbers[:, None] * 1_000_003 + torch.arange(width // 8)
    return TensorDict(columns, batch_size=[count])


def intact(batch: TensorDict) -> list[int]:
    """The numbers of rows made by `numbered`, once their bytes have been checked."""
    blob = batch["blob"]
    blob = (blob.values() if blob.is_nested else blob).view(len(batch), -1)
    assert torch.equal(blob, batch["n"][:, None] * 1_000_003 + torch.arange(blob.shape[1]))
    numbers: list[int] = batch["n"].tolist()
    return numbers
