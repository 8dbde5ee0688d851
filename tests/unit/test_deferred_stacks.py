"""A long column of plain values makes its members only when they are needed, and nobody can tell."""

import copy
import pickle

import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack

from transfer_queue.codec.encode import encode_batch
from transfer_queue.codec.internals import DeferredStack, make_stack

ROWS = 200


def values():
    return [[f"text {row}", {"row": row}, [row, None], None][row % 4] for row in range(ROWS)]


def assign_to_a_row(batch):
    batch["x"][3] = "changed"
    return batch


def assign_to_a_member(batch):
    batch.get("x")[3].data = "changed"
    return batch


def change_the_list(batch):
    batch.get("x").tolist().clear()
    return batch


def lock(batch):
    return batch.lock_().get("x").is_locked


USES = {
    "item": lambda batch: batch["x"],
    "row": lambda batch: batch[5]["x"],
    "slice": lambda batch: batch[5:9],
    "index": lambda batch: batch[torch.tensor([7, 2])],
    "length": lambda batch: len(batch.get("x")),
    "iterate": lambda batch: [member.data for member in batch.get("x")],
    "repr": repr,
    "repr of the stack": lambda batch: repr(batch.get("x")),
    "clone": lambda batch: batch.clone(),
    "copy": lambda batch: copy.copy(batch.get("x")),
    "deepcopy": copy.deepcopy,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "pickle names only tensordict": lambda batch: b"transfer_queue" in pickle.dumps(batch),
    "cat": lambda batch: torch.cat([batch, batch]),
    "stack": lambda batch: torch.stack([batch, batch]),
    "lazy stack": lambda batch: lazy_stack([batch, batch]),
    "cat of stacks": lambda batch: torch.cat([batch.get("x"), batch.get("x")]),
    "chunk": lambda batch: batch.chunk(4)[1],
    "reshape": lambda batch: batch.reshape(2, -1),
    "to": lambda batch: batch.to("cpu"),
    "to_dict": lambda batch: batch.to_dict()["x"],
    "another like it": lambda batch: type(batch.get("x"))("a", "b"),
    "put": lambda batch: encode_batch(batch).columns["x"].gathered().tolist(),
    **{use.__name__: use for use in (assign_to_a_row, assign_to_a_member, change_the_list, lock)},
}


def outcome(use, stack):
    result = use(TensorDict._new_unsafe({"x": stack}, batch_size=torch.Size([ROWS])))
    if isinstance(result, NonTensorStack):
        return result.batch_size, result.tolist()
    if hasattr(result, "batch_size"):
        return result.batch_size, result.get("x").tolist()
    return result


@pytest.mark.parametrize("use", USES)
def test_it_behaves_as_a_plain_stack(use):
    assert outcome(USES[use], make_stack(values())) == outcome(USES[use], NonTensorStack(*values()))


@pytest.mark.parametrize("use", ["item", "length", "put"])
def test_the_commonest_uses_make_no_members(use):
    stack = make_stack(values())
    outcome(USES[use], stack)
    assert type(stack) is DeferredStack and isinstance(stack, NonTensorStack)
