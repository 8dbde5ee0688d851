import copy
import pickle
import random
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from transfer_queue.metadata import BatchMeta, KVBatchMeta


def dense(shape=(2,), dtype=torch.int64):
    return {"dtype": dtype, "shape": shape, "is_nested": False, "is_non_tensor": False}


def make(ids=(0, 1, 2), partition="p", **options):
    """Row i has a dense field, and a ragged one of length i + 1."""
    ragged = dense(None) | {"is_nested": True, "per_sample_shapes": [(i + 1,) for i in ids]}
    options = {"field_schema": {"x": dense(), "ragged": ragged}, "production_status": [1] * len(ids)} | options
    return BatchMeta(list(ids), [partition] * len(ids), **options)


def fetched(tags, **options):
    meta = make(range(len(tags)), custom_meta=tags, **options)
    meta.mark_tags_stored()
    return meta


def pickled(meta):
    return pickle.loads(pickle.dumps(meta))


def test_importing_metadata_does_not_import_torch():
    check = "import sys, transfer_queue.metadata; assert not {'torch', 'tensordict', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_meta_without_rows_is_empty_and_not_ready():
    for meta in (BatchMeta(), BatchMeta.empty(), BatchMeta.concat([]), pickled(BatchMeta()), make()[:0].copy()):
        assert (len(meta), meta.is_ready, meta.custom_meta, meta.chunk_by_partition()) == (0, False, [], [])


def test_a_meta_is_ready_when_all_its_rows_are():
    meta = make(production_status=torch.tensor([1, 0, 1]))
    assert not meta.is_ready
    assert meta.select_samples([0, 2]).is_ready
    assert not BatchMeta([0], ["p"]).is_ready


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BatchMeta([0], ["p", "q"]), ValueError, "partition_ids has 2"),
        (lambda: make(production_status=[1]), ValueError, "production_status length 1"),
        (lambda: make(custom_meta=[{}]), ValueError, "custom_meta length 1"),
        (lambda: BatchMeta([0], ["p"], make().field_schema), ValueError, "'ragged' per_sample_shapes length 3"),
        (lambda: make()[3], IndexError, "out of range"),
        (lambda: make()["x"], TypeError, "not supported"),
        (lambda: make().samples[3], IndexError, "out of range"),
        (lambda: make().select_samples([-1]), ValueError, r"range \[0, 3\)"),
        (lambda: make().reorder([0, 1]), ValueError, "length 2"),
        (lambda: make().reorder([0, 1, 1]), ValueError, "duplicates"),
        (lambda: make().reorder([0, 1, 3]), ValueError, "range"),
        (lambda: make().chunk(0), ValueError, "at least 1"),
        (lambda: make().get_shapes("y"), KeyError, "'y' not found"),
        (lambda: make().update_custom_meta([{}]), ValueError, "batch size: 3"),
        (lambda: make().add_fields(TensorDict({}, [2])), ValueError, "batch size mismatch"),
        (lambda: make().union(make([2, 1, 0])), ValueError, "global_indexes do not match"),
        (lambda: make().union(make(partition="q")), ValueError, "partition_ids do not match"),
        (lambda: make(epoch=1).union(make(epoch=2)), ValueError, "different deployments"),
        (lambda: BatchMeta.concat([make(epoch=0), make(epoch=2)]), ValueError, "different deployments"),
        (lambda: BatchMeta.concat([make(), make().select_fields(["x"])]), ValueError, "field_names mismatch"),
        (lambda: BatchMeta.concat([make(extra_info={"k": n}) for n in (1, 2)]), ValueError, "'k' has conflicting"),
        (
            lambda: BatchMeta.concat([make(field_schema={"x": dense(dtype=t)}) for t in (torch.int8, torch.half)]),
            ValueError,
            "'x' dtype mismatch",
        ),
    ],
)
def test_bad_use_of_a_batch_meta_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_add_fields_describes_each_kind_of_column():
    columns = {
        "scalar": torch.arange(2),
        "matrix": torch.ones(2, 3, 4),
        "ragged": torch.nested.nested_tensor([torch.ones(1), torch.ones(3)], layout=torch.jagged),
        "text": NonTensorStack("a", "b"),
    }
    meta = BatchMeta([5, 6], ["p", "p"])
    assert meta.add_fields(TensorDict(columns, [2])) is meta
    assert meta.is_ready
    assert meta.field_names == ["matrix", "ragged", "scalar", "text"]
    assert [meta.get_shapes(name) for name in columns] == [[(1,)] * 2, [(3, 4)] * 2, [(1,), (3,)], [None] * 2]
    assert meta.get_dtypes("scalar") == [torch.int64] * 2
    assert meta.field_schema["text"] == {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": True}
    row = meta.samples[-1]
    assert (row.global_index, row.partition_id, row.production_status) == (6, "p", 1)
    assert row.fields["ragged"] == {"dtype": torch.float32, "shape": (3,), "is_nested": True, "is_non_tensor": False}
    assert not BatchMeta([5, 6], ["p", "p"]).add_fields(TensorDict(columns, [2]), set_all_ready=False).is_ready


def test_indexing_gives_metas_and_select_fields_ignores_unknown_names():
    meta = make([4, 5, 6])
    assert [part.global_indexes for part in (meta[-1], meta[np.int64(1)], meta[::2])] == [[6], [5], [4, 6]]
    assert [row.global_indexes for row in meta] == [[4], [5], [6]]
    assert meta.select_fields(["x", "unknown"]).field_names == ["x"]


def test_chunks_are_even_and_keep_the_extra_info():
    chunks = make(range(10), extra_info={"step": 3}).chunk(4)
    assert [chunk.global_indexes for chunk in chunks] == [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]
    assert all(chunk.extra_info == {"step": 3} for chunk in chunks)
    assert [len(chunk) for chunk in make().chunk(4)] == [1, 1, 1, 0]
    mixed = pickled(BatchMeta([0, 1, 2], ["q", "p", "q"]))
    assert [chunk.global_indexes for chunk in mixed.chunk_by_partition()] == [[0, 2], [1]]


def test_concat_keeps_each_rows_shape_when_dense_parts_differ():
    joined = BatchMeta.concat([make([i], field_schema={"x": dense((i,))}) for i in (2, 3)])
    assert joined.get_shapes("x") == [(2,), (3,)]
    assert joined.field_schema["x"]["is_nested"]
    assert BatchMeta.concat([make(), make()]).field_schema["x"] == dense()


def test_concat_merges_extra_info_that_agrees():
    parts = [make(extra_info={"t": torch.arange(2), "lr": lr, name: 1}) for name, lr in (("a", 1), ("b", 1.0))]
    assert list(BatchMeta.concat([BatchMeta(), *parts]).extra_info) == ["t", "lr", "a", "b"]


def test_union_joins_fields_and_an_edit_beats_a_fetched_tag():
    left = fetched([{"a": 1, "b": 1}], epoch=7).select_fields(["x"])
    right = fetched([{"a": 1, "b": 2}], production_status=[0]).select_fields(["ragged"])
    left.custom_meta[0]["a"] = 5
    both = left.union(right)
    assert (both.field_names, both.is_ready, both.epoch) == (["ragged", "x"], False, 7)
    assert (both.custom_meta, both.changed_tags()) == ([{"a": 5, "b": 2}], [{"a": 5}])
    assert left.is_ready
    assert BatchMeta().union(left).global_indexes == left.union(None).global_indexes == [0]


def test_extra_info_is_a_dict_with_named_accessors():
    meta = make()
    meta.set_extra_info("a", [1])
    meta.update_extra_info({"b": 2})
    meta.get_all_extra_info()["a"].append(2)
    assert (meta.get_extra_info("a"), meta.get_extra_info("c", 3)) == ([1], 3)
    assert (meta.remove_extra_info("b"), meta.remove_extra_info("b"), meta.has_extra_info("b")) == (2, None, False)
    meta.clear_extra_info()
    assert meta.extra_info == {}


def test_a_copy_and_its_source_share_nothing_mutable():
    tag = {"list": [1]}
    meta = fetched([tag, tag], extra_info={"list": [1]})
    twin = meta.copy()
    twin.custom_meta[0]["list"].append(2)
    twin.extra_info["list"].append(2)
    twin.production_status[0] = 0
    twin.field_schema["x"]["dtype"] = None
    assert twin.custom_meta == [{"list": [1, 2]}, {"list": [1]}]
    assert meta.custom_meta == [tag, tag] == [{"list": [1]}] * 2
    assert (meta.extra_info, meta.is_ready, meta.field_schema["x"]) == ({"list": [1]}, True, dense())


class Plain:
    def __init__(self):
        self.items = [1]


@dataclass
class Holder:
    array: np.ndarray


def awkward_tag():
    nan = float("nan")
    arrays = {"array": np.array([1.0, nan]), "tensor": torch.tensor([nan, 2]), "holder": Holder(np.arange(3))}
    return {"n": 1, "nan": nan, "deep": {"list": [nan]}, "plain": Plain(), "set": {1, 2}} | arrays


@pytest.mark.parametrize("carry", [lambda meta: meta, pickled, copy.deepcopy, BatchMeta.copy])
def test_tags_that_were_only_read_are_not_changed(carry):
    meta = fetched([awkward_tag()])
    assert meta.custom_meta[0]["n"] == 1
    meta = carry(meta)
    assert meta.custom_meta[0]["n"] == 1
    assert meta.changed_tags() is None


@pytest.mark.parametrize(
    ("key", "edit"),
    [
        ("n", lambda tag: tag.update(n=True)),
        ("new", lambda tag: tag.update(new=None)),
        ("deep", lambda tag: tag["deep"]["list"].append(2)),
        ("array", lambda tag: tag["array"].fill(0)),
        ("tensor", lambda tag: tag["tensor"].zero_()),
        ("holder", lambda tag: tag["holder"].array.fill(0)),
        ("plain", lambda tag: tag["plain"].items.clear()),
        ("set", lambda tag: tag["set"].add(3)),
    ],
)
def test_an_edit_in_place_changes_only_its_key(key, edit):
    meta = fetched([awkward_tag(), awkward_tag()])
    edit(meta.samples[1].custom_meta)
    for carried in (meta, pickled(meta)):
        assert [list(tag) for tag in carried.changed_tags()] == [[], [key]]


def test_a_key_given_to_update_is_changed_even_if_equal():
    meta = fetched([{"a": 1, "b": 2}, {"a": 1}])
    sibling = meta.copy()
    meta.update_custom_meta([{"a": 1}, {}])
    assert meta.changed_tags() == pickled(meta).changed_tags() == [{"a": 1}, {}]
    assert sibling.changed_tags() is None
    meta.mark_tags_stored()
    assert meta.changed_tags() is None


def test_a_tag_held_across_a_store_can_still_be_edited():
    meta = make()
    held = meta.custom_meta[0]
    meta.mark_tags_stored()
    meta.reorder([2, 1, 0])
    held["a"] = 1
    assert meta.changed_tags() == [{}, {}, {"a": 1}]


def test_tags_of_a_hand_built_meta_are_all_changed_until_cleared():
    meta = make(custom_meta=[{"a": 1}, {}, None])
    assert meta.changed_tags() == [{"a": 1}, {}, {}]
    meta.clear_custom_meta()
    assert (meta.changed_tags(), meta.get_all_custom_meta()) == (None, [{}, {}, {}])


@pytest.mark.parametrize("seed", range(20))
def test_everything_about_a_row_follows_it_through_any_rearrangement(seed):
    rng = random.Random(seed)

    def shuffled(meta):
        meta.reorder(np.array(rng.sample(range(len(meta)), len(meta))))
        return meta

    moves = [
        pickled,
        shuffled,
        BatchMeta.copy,
        lambda meta: meta.union(meta.select_fields(["x"])),
        lambda meta: meta.select_samples(rng.sample(range(len(meta)), len(meta) - 1)),
        lambda meta: BatchMeta.concat(map(pickled, reversed(meta.chunk(rng.randint(1, 30))))),
    ]
    meta = fetched([{"id": i} for i in range(24)], production_status=[i % 2 for i in range(24)], epoch=9)
    edited = set()
    for _ in range(12):
        if rng.random() < 0.3:
            row = rng.randrange(len(meta))
            meta.custom_meta[row]["edited"] = True
            edited.add(meta.global_indexes[row])
        meta = rng.choice(moves)(meta)
        ids = meta.global_indexes
        assert (meta.epoch, meta.partition_ids) == (9, ["p"] * len(ids))
        assert meta.get_shapes("ragged") == [(i + 1,) for i in ids]
        assert meta.production_status.tolist() == [i % 2 for i in ids]
        assert [tag["id"] for tag in meta.get_all_custom_meta()] == ids
        assert (meta.changed_tags() or [{}] * len(ids)) == [{"edited": True} if i in edited else {} for i in ids]


def test_a_pickle_holds_a_few_bytes_per_row_and_each_tag_once():
    rows = 10_000
    meta = BatchMeta(range(rows), [f"train_{0}" for _ in range(rows)], {"x": dense()})
    assert meta.custom_meta[0] == {}
    assert len(pickle.dumps(meta)) < 5 * rows
    tags = [{"step": i} for i in range(rows)]
    meta.update_custom_meta(tags)
    meta.mark_tags_stored()
    assert len(pickle.dumps(meta)) < 5 * rows + len(pickle.dumps(tags))


def keyed(keys="abc", partition="p", fields=("x",), **extra_info):
    return KVBatchMeta(list(keys), [{"key": key} for key in keys], partition, list(fields), extra_info)


def test_a_key_meta_copies_its_tags_and_extra_info():
    tag, extra_info = {"list": [1]}, {"list": [1]}
    meta = KVBatchMeta(["a", "b"], [tag] * 2, extra_info=extra_info)
    meta.tags[0]["list"].append(2)
    meta.extra_info["list"].append(2)
    assert tag == extra_info == meta.tags[1] == {"list": [1]}
    assert KVBatchMeta() == KVBatchMeta([], [], None, None, {})


def test_tags_follow_their_keys():
    meta = keyed("abcde", step=1)
    assert meta.select_keys(["d", "a"]) == keyed("da", step=1)
    assert meta.chunk(2) == [keyed("abc", step=1), keyed("de", step=1)]
    assert KVBatchMeta.concat(meta.chunk(7)) == pickled(meta) == meta
    meta.reorder(np.array([4, 3, 2, 1, 0]))
    assert meta == keyed("edcba", step=1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: KVBatchMeta(["a"]), ValueError, "same length"),
        (lambda: keyed("aa"), ValueError, "duplicated keys"),
        (lambda: keyed(fields="xx"), ValueError, "duplicated fields"),
        (lambda: keyed().select_keys(["z"]), RuntimeError, "'z'.* not found"),
        (lambda: keyed().select_keys(["a", "a"]), ValueError, "duplicate keys"),
        (lambda: keyed().reorder([0]), ValueError, "batch size 3"),
        (lambda: keyed().reorder([0, 1, -2]), ValueError, "duplicate indexes"),
        (lambda: keyed().reorder([0, 1, 3]), IndexError, "out of range"),
        (lambda: KVBatchMeta.concat([keyed(), keyed("z", "q")]), ValueError, "Partition"),
        (lambda: KVBatchMeta.concat([keyed(), keyed("z", fields="y")]), ValueError, "Field names"),
        (lambda: KVBatchMeta.concat([keyed(k=1), keyed("z", k=2)]), ValueError, "'k' has conflicting"),
    ],
)
def test_bad_use_of_a_key_meta_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
