"""A tensor whose parts disagree is stored as its original rows, or refused."""

import pickle

import pytest
import torch
from tensordict import TensorDict

import transfer_queue as tq

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state|invariant checks):UserWarning")


def blocks(*shapes):
    return [torch.randn(shape) for shape in shapes]


def changed(tensor, **parts):
    for name, value in parts.items():
        setattr(tensor, name, value)
    return tensor


def jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def from_parts(values, offsets, lengths=None, **options):
    if lengths is not None:
        lengths = torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets), lengths, **options)


def joined_on_first_axis(rows):
    """What verl has when it sets the ragged axis of position ids that were all of one length."""
    return changed(jagged(rows), _ragged_idx=2)


def joined_on_last_axis(rows):
    """How verl builds position ids."""
    offsets = torch.tensor([0, *(row.shape[1] for row in rows)]).cumsum(0)
    return changed(from_parts(torch.cat(rows, 1), offsets.tolist()), _ragged_idx=2)


def as_lists(rows):
    return [row.tolist() for row in rows]


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (joined_on_first_axis, [(4, 10), (4, 10)]),
        (joined_on_first_axis, [(4, 3), (4, 3)]),
        (joined_on_first_axis, [(4, 10)]),
        (joined_on_first_axis, [(4, 4)]),
        (joined_on_last_axis, [(4, 10), (4, 7)]),
        (joined_on_last_axis, [(4, 1), (4, 2)]),
    ],
)
def test_a_jagged_tensor_whose_ragged_axis_was_set_gives_its_original_rows(client, build, shapes):
    rows = blocks(*shapes)
    tensor = build(rows)
    meta = client.put({"x": tensor, "outer": {"x": tensor}, "object": [{"x": tensor}] * len(rows)}, partition_id="p")
    got = client.get_data(meta)
    assert as_lists(got["x"].unbind()) == as_lists(rows)
    assert as_lists(got["outer", "x"].unbind()) == as_lists(rows)
    assert as_lists(got.get("object").tolist()[0]["x"].unbind()) == as_lists(rows)
    meta.add_fields(TensorDict({"y": tensor}, [len(rows)]))
    assert meta.get_shapes("y") == shapes


def shrunk(tensor):
    tensor.untyped_storage().resize_(8)
    return tensor


UNSOUND = {
    "axis set, and both fit": lambda: joined_on_first_axis(blocks((4, 8), (4, 8))),
    "axis set, then pickled": lambda: pickle.loads(pickle.dumps(joined_on_first_axis(blocks((4, 10), (4, 10))))),
    "offsets stop short": lambda: from_parts(torch.ones(10), [0, 2, 4]),
    "offsets run over": lambda: from_parts(torch.ones(10, 2), [0, 2, 11]),
    "offsets go back": lambda: from_parts(torch.ones(10), [0, 12, 10]),
    "offsets below zero": lambda: from_parts(torch.ones(10), [-4, -2, -1]),
    "offsets are fractions": lambda: from_parts(torch.ones(10), [0, 2.5, 10]),
    "lengths run over": lambda: from_parts(torch.ones(10), [0, 8, 10], [2, 3]),
    "lengths below zero": lambda: from_parts(torch.ones(10), [0, 8, 10], [2, -1]),
    "too few lengths": lambda: changed(from_parts(torch.ones(10), [0, 8, 10], [2, 2]), _lengths=torch.tensor([2])),
    "offsets replaced": lambda: changed(jagged(blocks(2, 3)), _offsets=torch.tensor([0, 1, 2, 5])),
    "values replaced": lambda: changed(jagged(blocks((2, 3), (3, 3))), _values=torch.ones(5, 4)),
    "longest row misreported": lambda: from_parts(torch.ones(10), [0, 2, 10], max_seqlen=4),
    "sparse index out of range": lambda: torch.sparse_coo_tensor([[0], [9]], [1.0], (2, 2), check_invariants=False),
    "compressed index out of range": lambda: torch.sparse_csr_tensor(
        [0, 1, 1], [9], [1.0], (2, 2), check_invariants=False
    ),
    "storage shrunk": lambda: shrunk(torch.ones(2, 4)),
}
PLACES = {
    "field": lambda tensor: tq.kv_batch_put(["a", "b"], "p", {"bad": tensor}),
    "nested field": lambda tensor: tq.kv_batch_put(["a", "b"], "p", {"bad": {"inner": tensor}}),
    "row": lambda tensor: tq.kv_put("a", "p", {"bad": tensor}),
    "object": lambda tensor: tq.kv_put("a", "p", {"bad": {"inner": [tensor]}}),
    "tag": lambda tensor: tq.kv_put("a", "p", tag={"bad": tensor}),
}


@pytest.mark.parametrize("make", UNSOUND.values(), ids=UNSOUND)
def test_a_tensor_whose_parts_disagree_is_refused_wherever_it_is(store, make):
    for put in PLACES.values():
        with pytest.raises(tq.FieldError, match="'bad'"):
            put(make())
    assert tq.kv_list() == {}


def test_a_jagged_tensor_may_claim_a_longer_row_than_it_has(client):
    meta = client.put({"x": from_parts(torch.arange(3), [0, 1, 3], max_seqlen=4096)}, partition_id="p")
    assert as_lists(client.get_data(meta)["x"].unbind()) == [[0], [1, 2]]


def test_jagged_tensors_in_one_object_still_share_their_offsets(store):
    first = jagged([torch.ones(1), torch.ones(2)])
    tq.kv_put("a", "p", {"x": {"first": first, "second": first * 2}})
    (got,) = tq.kv_batch_get("a", "p").get("x").tolist()
    assert (got["first"] * got["second"]).to_padded_tensor(0).tolist() == [[2, 0], [2, 2]]
