"""What tags may hold, and how `where` compares it."""

import pickle
import types
import uuid

import numpy as np
import pytest
import torch

import transfer_queue as tq
from transfer_queue.protocol.where import compile_where

pytestmark = pytest.mark.filterwarnings("ignore:.*prototype stage:UserWarning")


class Scores(torch.Tensor):
    pass


def large():
    """Four times the limit of a tag."""
    return torch.arange(float(1 << 20))


def assert_own_values(tensor, wanted):
    assert tensor.tolist() == wanted
    assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert not tensor.requires_grad


def test_a_tensor_in_a_tag_is_stored_as_its_own_values(store):
    view = (large().requires_grad_() * 2)[1:3]
    tag = {"bare": view, "within": [{"pair": (view, 1)}], "object": types.SimpleNamespace(view=view)}
    (returned,) = tq.kv_put("a", "p", tag=tag).tags
    for got in returned, tq.kv_list("p")["p"]["a"]:
        for tensor in got["bare"], got["within"][0]["pair"][0], got["object"].view:
            assert_own_values(tensor, [2, 4])


def test_any_kind_of_tensor_in_a_tag_leaves_the_rest_of_its_storage_behind(store):
    starts = torch.tensor([0, 1])
    tag = {
        "subclass": large()[:2].as_subclass(Scores),
        "parameter": torch.nn.Parameter(large()[:2]),
        "jagged": torch.nested.narrow(large().view(2, -1), 1, starts, starts + 1, layout=torch.jagged),
        "strided": torch.nested.nested_tensor([large().view(1, -1)]).chunk(1 << 10, -1)[1],
    }
    tq.kv_put("a", "p", tag=tag)
    got = tq.kv_list("p")["p"]["a"]
    assert type(got["subclass"]) is Scores
    assert_own_values(got["subclass"], [0, 1])
    assert got["parameter"].tolist() == [0, 1]
    for name in "jagged", "strided":
        assert [row.tolist() for row in got[name].unbind()] == [row.tolist() for row in tag[name].unbind()]


def test_a_meta_keeps_only_the_values_of_a_tensor_in_its_tags(client):
    meta = client.put({"n": torch.ones(1)}, partition_id="p")
    meta.update_custom_meta([{"loss": (large().requires_grad_() * 2)[3], "sparse": torch.eye(2).to_sparse()}])
    client.set_custom_meta(meta)
    assert len(pickle.dumps(meta)) < 10_000
    assert meta.changed_tags() is None
    (stored,) = client.get_meta(["n"], 1, "p", mode="force_fetch").custom_meta
    assert_own_values(stored["loss"], 6)


def test_a_where_and_a_sampling_config_carry_only_a_tensors_own_values(client):
    tq.kv_batch_put(["a", "b"], "p", {"n": torch.arange(2)}, [{"step": 3}, {"step": 4}])
    step = large()[4]
    assert list(tq.kv_list("p", where={"step": {"in": [step]}})["p"]) == ["b"]
    meta = client.get_meta(["n"], 1, "p", task_name="t", sampling_config={"extra": (step,)}, where={"step": step})
    assert client.get_data(meta)["n"].tolist() == [1]


VALUES = [0, 1, 1.0, True, 2.5, 2**63, "1", b"1", None, [], [1], [True, [2.0]], [1, [2]], {}, {"a": [1]}, {"a": [1.0]}]


@pytest.mark.parametrize("options", [[], [True], [1.0, "1"], [[1, [2]], None], [{"a": [True]}, [], 2.0**63], VALUES])
def test_in_and_not_in_mean_what_they_do_for_a_list(store, options):
    values = [*VALUES, float("nan")]
    keys = [str(number) for number in range(len(values))]
    tq.kv_batch_put([*keys, "untagged"], "p", tags=[*({"v": value} for value in values), {}])
    inside = [key for key, value in zip(keys, values) if value in options]
    outside = [key for key in keys if key not in inside]
    options = [*options, float("nan")]
    assert list(tq.kv_list("p", where={"v": {"in": options}})["p"]) == inside
    assert list(tq.kv_list("p", where={"v": {"not in": options}})["p"]) == outside


def test_in_tells_pickled_values_apart(store):
    ids = [uuid.UUID(int=1000 + number) for number in range(3)]
    tq.kv_batch_put(list("abc"), "p", tags=[{"id": one, "step": np.int64(n)} for n, one in enumerate(ids)])
    assert list(tq.kv_list("p", where={"id": {"in": [ids[1]]}})["p"]) == ["b"]
    assert list(tq.kv_list("p", where={"id": {"not in": [ids[1]]}, "step": {"in": [1, 2.0]}})["p"]) == ["c"]


@pytest.mark.parametrize("operator", ["in", "not in"])
@pytest.mark.parametrize("shape", [lambda text: text, lambda text: [text], lambda text: {"a": text}])
def test_in_does_not_compare_a_tag_with_every_option(operator, shape):
    comparisons = []

    class Counted(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return super().__eq__(other)

    matches = compile_where({"uid": {operator: [shape(f"u{number}") for number in range(1000)]}})
    assert matches({"uid": shape(Counted("u999"))}) == (operator == "in")
    assert len(comparisons) == 1
