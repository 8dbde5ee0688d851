"""What is written comes back: values, types, shapes and bits."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import itertools
import os
import pickle
import threading
import types
import uuid

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image
from tensordict import MetaData, NonTensorData, NonTensorStack, TensorDict, UnbatchedTensor, lazy_stack

import transfer_queue as tq
from transfer_queue.codec.devices import OnDevice, as_tensor
from transfer_queue.codec.tensors import DTYPES
from transfer_queue.protocol.limits import EXTENT_BYTES

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state|experimental):UserWarning")

LAYOUTS = ["jagged", "auto", "padded"]
Point = collections.namedtuple("Point", "x y")


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Note:
    text: str


@pytest.fixture(params=["auto", "zmq"])
def wired(request, store):
    """A client on each transport."""
    client = tq.TransferQueueClient("test", store.info, transport=request.param)
    yield client
    client.close()


def jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def noise(shape, dtype, seed=0):
    """Any bit patterns, NaNs with payloads among them."""
    size = int(np.prod(shape)) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    data = np.random.default_rng(seed).integers(0, 2 if dtype is torch.bool else 256, size, np.uint8)
    return torch.from_numpy(data).view(dtype).view(shape)


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert bits(got) == bits(wanted) and not got.requires_grad
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(got, wanted, strict=True)
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        assert len(got) == len(wanted)
        for pair in zip(got, wanted):
            assert_same(*pair)
    else:
        assert repr(got) == repr(wanted) if isinstance(wanted, float) else got == wanted


def rows_of(column):
    return list(column.unbind()) if isinstance(column, torch.Tensor) else column.tolist()


def round_trip(client, column, size=None, **options):
    data = {"x": column} if size is None else TensorDict({"x": column}, [size])
    return client.get_data(client.put(data, partition_id="p"), **options).get("x")


def ragged_axis(column):
    assert column.layout is torch.jagged
    return next(axis for axis, size in enumerate(column.shape) if not isinstance(size, int)) - 1


# Tensors


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scalars_come_back_as_one_dense_tensor(client, layout):
    assert_same(round_trip(client, torch.arange(3.0), 3, layout=layout), torch.arange(3.0))
    assert_same(round_trip(client, [torch.tensor(1), torch.tensor(2)], layout=layout), torch.tensor([1, 2]))
    assert_same(round_trip(client, torch.tensor([7]), 1, layout=layout), torch.tensor([7]))


def test_every_dtype_keeps_its_bits(wired):
    for dtype in DTYPES.values():
        dense = noise((3, 2, 5), dtype)
        assert_same(round_trip(wired, dense, 3), dense)
        rows = [noise((length,), dtype, length) for length in (3, 0, 5)]
        column = round_trip(wired, rows)
        assert column.offsets().tolist() == [0, 3, 3, 8] and column.dtype is dtype
        assert bits(column.values()) == b"".join(map(bits, rows))


VIEWS = {
    "transposed": lambda: torch.arange(24.0).view(2, 3, 4).permute(1, 2, 0),
    "stepped": lambda: torch.arange(40).view(4, 10)[1::2, ::3],
    "offset": lambda: torch.arange(40).view(4, 10)[2:],
    "expanded": lambda: torch.arange(3).expand(4, 3),
    "one strided value": lambda: torch.arange(10)[3::20],
    "channels last": lambda: torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
    "leaf needing grad": lambda: torch.randn(2, 3, requires_grad=True),
    "result needing grad": lambda: torch.randn(2, 3, requires_grad=True) * 2,
    "conjugate": lambda: torch.randn(2, 3, dtype=torch.complex64).conj(),
    "negative": lambda: torch.randn(2, 3, dtype=torch.complex64).conj().imag,
    "rows of nothing": lambda: torch.zeros(3, 0, 2),
    "inference": torch.inference_mode()(lambda: torch.ones(2, 3)),
}


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_any_view_of_memory_is_stored_by_value_and_detached(client, make):
    tensor = make()
    assert_same(round_trip(client, tensor, len(tensor), layout="auto"), tensor)
    assert_same(round_trip(client, [{"inside": tensor}]).tolist(), [{"inside": tensor}])


NESTED = {
    "jagged": lambda: jagged([torch.randn(n, 2) for n in (3, 0, 1)]),
    "strided": lambda: torch.nested.nested_tensor([torch.randn(n, 2) for n in (3, 0, 1)]),
    "transposed": lambda: jagged([torch.randn(n, 4) for n in (3, 5, 1)]).transpose(1, 2),
    "with holes": lambda: torch.nested.narrow(
        torch.randn(3, 6), 1, torch.tensor([0, 2, 1]), torch.tensor([2, 4, 0]), layout=torch.jagged
    ),
    "offsets inside the values": lambda: torch.nested.nested_tensor_from_jagged(
        torch.arange(10), torch.tensor([2, 4, 5, 9])
    ),
    "int32 offsets, many rows": lambda: torch.nested.nested_tensor_from_jagged(
        torch.arange(4950), torch.arange(100).cumsum(0).int()
    ),
    "needing grad": lambda: jagged([torch.randn(n, requires_grad=True) for n in (3, 2, 1)]),
}


@pytest.mark.parametrize("make", NESTED.values(), ids=NESTED)
def test_nested_tensors_come_back_jagged_row_for_row(client, make):
    nested = make()
    column = round_trip(client, nested, nested.size(0))
    assert column.layout is torch.jagged
    offsets = nested.offsets().tolist() if nested.layout is torch.jagged else [0]
    wanted = nested.unbind() if offsets[0] == 0 else map(torch.arange, offsets, offsets[1:])
    assert_same(rows_of(column), list(wanted))


@pytest.mark.parametrize("form", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
def test_sparse_tensors_keep_their_values(client, form):
    dense = torch.tensor([[0.0, 2, 0], [0, 0, 0], [1, 0, 3]])
    assert_same(round_trip(client, getattr(dense, form)(), 3).to_dense(), dense)


def test_sparse_rows_are_detached_and_can_be_read_in_any_order(client):
    rows = [(torch.eye(3) * n).to_sparse().requires_grad_() for n in range(3)]
    column = client.get_data(client.put({"x": rows}, partition_id="p").select_samples([2, 0]))["x"]
    assert_same(column.to_dense(), torch.stack([torch.eye(3) * 2, torch.zeros(3, 3)]))


def test_a_numeric_array_is_a_column_of_tensors(client):
    assert_same(round_trip(client, np.arange(6, dtype=">i4")[::2]), torch.tensor([0, 2, 4], dtype=torch.int32))
    assert round_trip(client, np.ma.array([1, 2], mask=[0, 1])).tolist()[1] is np.ma.masked


# Objects

OBJECTS = [
    *(None, True, 0, -(2**63), 2**64 - 1, 2**200, 1.5, float("nan"), -0.0, 1j, "", "漢字🙂\0", "\ud800", b"\xff"),
    *((), (1, [2, (3,)]), {1, 2}, frozenset("a"), bytearray(b"ab"), range(3), [], [[1], [2]], {}, Point(1, 2)),
    *({1: "a", None: 2, (1, 2): 3, 1.5: b""}, collections.OrderedDict(b=1, a=2), Colour.RED, Note("n")),
    *(datetime.datetime(2020, 1, 2), uuid.UUID(int=5), decimal.Decimal("1.10"), np.float32(1.5), np.str_("s")),
    *(np.arange(3), np.array(5), np.zeros((0, 2)), np.asfortranarray(np.arange(6000.0).reshape(2, -1))),
    *(np.arange(9000)[::3], np.array(["a", "bc"]), np.array([{"a": 1}, None]), Image.new("RGB", (40, 40), "teal")),
    *({"pixels": torch.ones(40, 40, dtype=torch.bfloat16), "grid": [torch.tensor(3)]}, [torch.ones(2)], torch.ones(2)),
]


def object_array(values):
    array = np.empty(len(values), object)
    for position, value in enumerate(values):
        array[position] = value
    return array


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "column",
    [list, object_array, lambda values: NonTensorStack(*map(NonTensorData, values))],
    ids=["list", "array", "stack"],
)
def test_objects_keep_their_values_and_types(client, column, layout):
    got = round_trip(client, column(OBJECTS), layout=layout)
    assert isinstance(got, NonTensorStack) and got.batch_size == (len(OBJECTS),)
    assert_same(got.tolist(), OBJECTS)


def test_each_value_in_a_kv_put_dict_is_one_cell(store):
    fields = {f"f{number:02}": value for number, value in enumerate(OBJECTS[:-1])}
    tq.kv_put("k", "p", fields)
    got = tq.kv_batch_get("k", "p")
    assert all(isinstance(column, NonTensorStack) for column in got.values())
    assert_same({field: column.tolist()[0] for field, column in got.items()}, fields)


def test_equal_objects_written_as_a_stack_stay_a_stack(client):
    got = round_trip(client, NonTensorStack("same", "same"), 2, layout="auto")
    assert isinstance(got, NonTensorStack) and got.tolist() == ["same", "same"]


def test_objects_come_back_as_tensors_when_every_row_read_is_one(client):
    meta = client.put(
        {"x": NonTensorStack(*map(NonTensorData, [torch.ones(2), None, torch.ones(3)]))}, partition_id="p"
    )
    assert_same(client.get_data(meta).get("x").tolist(), [torch.ones(2), None, torch.ones(3)])
    assert client.get_data(meta.select_samples([0, 2]))["x"].offsets().tolist() == [0, 2, 5]


@pytest.mark.parametrize("held", [["a", ("b",), None], np.array(["a", "b", "c"]), np.arange(6).reshape(3, 2)])
def test_non_tensor_data_as_long_as_the_batch_gives_an_element_per_row(client, held):
    meta = client.put(TensorDict({"x": NonTensorData(held, batch_size=[3])}, [3]), partition_id="p")
    assert_same(client.get_data(meta.select_samples([2, 1])).get("x").tolist(), [held[2], held[1]])


@pytest.mark.parametrize("value", ["abc", None, (1, 2, 3), [1, 2], {"a": 1, "b": 2, "c": 3}, np.array(3)])
def test_any_other_non_tensor_data_is_each_rows_value(client, value):
    meta = client.put(TensorDict({"x": NonTensorData(value, batch_size=[3])}, [3]), partition_id="p")
    shared = client.get_data(meta[1:], layout="auto").get("x")
    assert isinstance(shared, NonTensorData) and shared.batch_size == (2,)
    assert_same(shared.data, value)
    assert_same(client.get_data(meta).get("x").tolist(), [value] * 3)


def test_a_shared_value_is_stored_once(client, store):
    client.put(TensorDict({"x": NonTensorData("s" * 100_000, batch_size=[500])}, [500]), partition_id="p")
    assert store.admin.clear("p").bytes < 200_000


def test_rows_share_a_value_across_puts_only_if_it_is_equal(client):
    a, b, c = (client.put({"n": torch.ones(2), "x": NonTensorData(text)}, partition_id="p") for text in "aac")
    assert client.get_data(tq.BatchMeta.concat([a, b]), layout="auto")["x"] == "a"
    assert client.get_data(tq.BatchMeta.concat([a, c]), layout="auto").get("x").tolist() == list("aacc")


def test_metadata_and_unbatched_tensors_are_shared_values(client):
    columns = {"m": MetaData([1, 2], batch_size=[2]), "u": UnbatchedTensor(torch.arange(2))}
    got = client.get_data(client.put(TensorDict(columns, [2]), partition_id="p")[1], layout="auto")
    assert got["m"] == [1, 2] and got["u"].tolist() == [0, 1]


@pytest.mark.parametrize("layout", ["jagged", "auto"])
def test_a_nested_tensordict_keeps_its_values(client, layout):
    inner = {"t": torch.arange(6).view(3, 2), "j": jagged([torch.ones(n) for n in (1, 2, 3)])}
    inner |= {"s": NonTensorStack("a", ("b",), "c"), "deeper": TensorDict({"n": torch.arange(3)}, [3])}
    meta = client.put(TensorDict({"x": TensorDict(inner, [3])}, [3]), partition_id="p")
    got = client.get_data(meta.select_samples([2, 1]), layout=layout)
    assert_same(got["x", "t"], torch.tensor([[4, 5], [2, 3]]))
    assert_same(rows_of(got["x", "j"]), [torch.ones(3), torch.ones(2)])
    assert got["x"].get("s").tolist() == ["c", ("b",)] and got["x", "deeper", "n"].tolist() == [2, 1]


def test_a_nested_tensordict_reads_alike_from_a_row_put_and_a_batch_put(store):
    tq.kv_put("a", "p", {"x": TensorDict({"n": torch.tensor(1)}, [])})
    tq.kv_batch_put(["b"], "p", {"x": {"n": torch.tensor([2])}})
    assert tq.kv_batch_get(["a", "b"], "p")["x", "n"].tolist() == [1, 2]


def test_a_nested_row_among_other_values_is_a_plain_dict(client):
    metas = [client.put({"x": column}, partition_id="p") for column in ({"a": {"b": ["text"]}}, [None])]
    assert_same(client.get_data(tq.BatchMeta.concat(metas)).get("x").tolist(), [{"a": {"b": "text"}}, None])


def test_a_nested_tensor_inside_an_object_is_detached(client):
    rows = [torch.randn(n, requires_grad=True) for n in (1, 2)]
    (got,) = round_trip(client, [{"j": jagged(rows)}]).tolist()
    assert_same(rows_of(got["j"]), rows)


def test_a_lazy_stack_of_ragged_rows_is_a_batch(client):
    rows = [TensorDict({"x": torch.arange(n), "s": "s" * n, "in": {"y": torch.ones(n)}}, []) for n in (1, 3)]
    got = client.get_data(client.put(lazy_stack(rows), partition_id="p"))
    assert_same(rows_of(got["x"]), [torch.arange(1), torch.arange(3)])
    assert got.get("s").tolist() == ["s", "sss"] and got["in", "y"].offsets().tolist() == [0, 1, 4]
    rows[1]["extra"] = torch.ones(1)
    with pytest.raises(tq.FieldError, match="extra"):
        client.put(lazy_stack(rows), partition_id="p")


@pytest.mark.parametrize("with_batch", [True, False])
def test_a_data_proto_becomes_tensors_stacks_and_shared_values(client, with_batch):
    proto = types.SimpleNamespace(
        batch=TensorDict({"ids": torch.arange(4).view(2, 2)}, [2]) if with_batch else None,
        non_tensor_batch={"uid": object_array(["a", ("b",)]), "score": np.array([0.5, 1.5])},
        meta_info={"eos": [1, 2], "temperature": 0.7},
    )
    got = client.get_data(client.put(proto, partition_id="p"), layout="auto")
    assert ("ids" in got.keys()) == with_batch  # noqa: SIM118
    assert_same(got.get("uid").tolist(), ["a", ("b",)])
    assert_same(got.get("score").tolist(), [np.float64(0.5), np.float64(1.5)])
    assert isinstance(got.get("eos"), NonTensorData) and (got["eos"], got["temperature"]) == ([1, 2], 0.7)


@pytest.mark.parametrize(
    "columns",
    [
        {"ok": torch.ones(2), "bad": torch.ones(3)},
        {"ok": torch.ones(2), "bad": "ab"},
        {"ok": torch.ones(2), "bad": torch.tensor(1)},
        {"ok": torch.ones(2), "bad": [1, threading.Lock()]},
        {"ok": torch.ones(2), "bad": torch.ones(2, device="meta")},
        {"ok": torch.ones(2), "bad": {"inner": [1]}},
        {"bad": NonTensorData([1, 2])},
    ],
)
def test_a_column_that_cannot_be_stored_is_named_and_nothing_is_written(client, columns):
    with pytest.raises(tq.FieldError, match="'bad'"):
        client.put(columns, partition_id="p")
    assert client.get_partition_list() == []


# Layouts


def test_the_jagged_layout_is_jagged_even_for_equal_lengths_or_one_row(client):
    assert round_trip(client, torch.ones(3, 4), 3).offsets().tolist() == [0, 4, 8, 12]
    assert round_trip(client, torch.ones(1, 4), 1).offsets().tolist() == [0, 4]


def test_the_auto_layout_stacks_rows_of_one_shape_unless_one_was_written_nested(client):
    dense = client.put({"x": torch.ones(2, 4)}, partition_id="p")
    nested = client.put({"x": jagged([torch.ones(4)] * 2)}, partition_id="p")
    assert_same(client.get_data(dense, layout="auto")["x"], torch.ones(2, 4))
    assert client.get_data(nested, layout="auto")["x"].is_nested
    assert client.get_data(tq.BatchMeta.concat([dense, nested]), layout="auto")["x"].is_nested


def test_the_padded_layout_pads_every_axis(client):
    rows = [torch.tensor([1, 2]), torch.tensor([], dtype=torch.int64), torch.tensor([3])]
    assert round_trip(client, rows, layout="padded").tolist() == [[1, 2], [0, 0], [3, 0]]
    assert round_trip(client, rows, layout="padded", padding_value=-100)[2].tolist() == [3, -100]
    blocks = [torch.ones(1, 2), torch.ones(2, 1)]
    got = round_trip(client, blocks, layout="padded", padding_value=0.5)
    assert got.tolist() == [[[1, 1], [0.5, 0.5]], [[1, 0.5], [1, 0.5]]]


@pytest.mark.parametrize("value", [0.5, float("nan"), float("inf"), 1000, 2**70])
def test_a_padding_value_that_the_dtype_cannot_hold_is_an_error(client, value):
    with pytest.raises(tq.FieldError, match=r"padding_value.*'x'"):
        round_trip(client, [torch.ones(n, dtype=torch.int8) for n in (1, 2)], layout="padded", padding_value=value)


def put_ids_and_mask(client):
    rows = [torch.ones(length, dtype=torch.int64) for length in (1, 2)]
    return client.put({"ids": rows, "mask": rows, "inputs": {"ids": rows, "mask": rows}}, partition_id="p")


def padding_in(batch):
    return [batch[field][0, 1].item() for field in ("ids", "mask", ("inputs", "ids"), ("inputs", "mask"))]


@pytest.mark.parametrize(
    ("padding", "wanted"),
    [
        ({"ids": 151643, "not read": 0.5}, [151643, 0, 0, 0]),
        (OmegaConf.create({"inputs.ids": 7}), [0, 0, 7, 0]),
        ({"inputs": 7, "inputs.mask": 0}, [0, 0, 7, 0]),
        ({}, [0, 0, 0, 0]),
    ],
)
def test_the_padding_value_may_be_given_by_field(client, store, padding, wanted):
    meta = put_ids_and_mask(client)
    assert padding_in(client.get_data(meta, layout="padded", padding_value=padding)) == wanted
    by_hand = tq.TransferQueueClient("a", store.info, layout="padded", padding_value=padding)
    assert padding_in(by_hand.get_data(meta)) == wanted
    by_hand.close()


def test_a_deployments_padding_value_may_be_given_by_field(start_store):
    conf = OmegaConf.create("client: {layout: padded, padding_value: {ids: 151643}}")
    client = start_store(conf).client
    assert padding_in(client.get_data(put_ids_and_mask(client))) == [151643, 0, 0, 0]


@pytest.mark.parametrize(("padding", "words"), [({"x": "0"}, "field 'x'"), ({1: 0}, "names of fields"), ([0], "dict")])
def test_a_wrong_padding_value_says_what_is_wrong(client, padding, words):
    with pytest.raises(tq.InvalidRequest, match=words):
        round_trip(client, torch.ones(1), padding_value=padding)


def test_the_layout_comes_from_the_call_then_the_client_then_the_default(client, store):
    meta = client.put({"x": [torch.ones(2), torch.ones(2), torch.ones(1)]}, partition_id="p")
    by_hand = tq.TransferQueueClient("a", store.info)
    padding = tq.TransferQueueClient("b", store.info, layout="padded", padding_value=9)
    assert client.get_data(meta[:2])["x"].is_nested and not by_hand.get_data(meta[:2])["x"].is_nested
    assert padding.get_data(meta)["x"][2].tolist() == [1, 9]
    assert padding.get_data(meta, layout="jagged")["x"].is_nested
    with pytest.raises(ValueError, match="layout"):
        client.get_data(meta, layout="dense")


def test_jagged_fields_of_equal_lengths_multiply_and_pad_to_the_longest_row(client):
    columns = {"a": [torch.full((n,), 2.0) for n in (1, 3)], "b": jagged([torch.full((n,), 4.0) for n in (1, 3)])}
    got = client.get_data(client.put(columns, partition_id="p"))
    assert (got["a"] * got["b"]).to_padded_tensor(0.0).tolist() == [[8, 0, 0], [8, 8, 8]]
    assert got["a"].sum(dim=1).tolist() == [2, 6]
    assert_same(rows_of(client.get_data(client.put(got, partition_id="q"))["b"]), rows_of(columns["b"]))


# The ragged axis


def test_the_ragged_axis_is_the_one_on_which_the_rows_differ(client):
    for axis in range(3):
        rows = [torch.randn(*[length if a == axis else 2 for a in range(3)]) for length in (3, 0, 4)]
        got = client.get_data(client.put({"position_ids": rows}, partition_id="p"))["position_ids"]
        assert ragged_axis(got) == axis
        assert_same(rows_of(got), rows)


@pytest.mark.parametrize("count", [1, 3])
def test_position_ids_of_equal_length_are_ragged_on_their_last_axis(client, count):
    ids = torch.arange(count * 28).view(count, 4, 7)
    got = client.get_data(client.put({"position_ids": ids, "other": ids}, partition_id="p"))
    assert (ragged_axis(got["position_ids"]), ragged_axis(got["other"])) == (1, 0)
    assert_same(rows_of(got["position_ids"]), rows_of(ids))


def test_equal_rows_take_the_configured_axis_then_the_partitions_then_the_written(client, store):
    written = client.put({"x": jagged([torch.ones(2, 3, 4)] * 2).transpose(1, 2)}, partition_id="p")
    assert ragged_axis(client.get_data(written)["x"]) == 1
    other = client.put({"x": torch.ones(1, 3, 2, 5)}, partition_id="p")
    assert ragged_axis(client.get_data(written)["x"]) == 2
    assert ragged_axis(tq.TransferQueueClient("c", store.info, ragged_axis={"x": 0}).get_data(written)["x"]) == 0
    client.clear_samples(other)
    assert ragged_axis(client.get_data(written)["x"]) == 1


def test_rows_that_differ_on_several_axes_come_back_strided(client):
    rows = [torch.randn(1, 2), torch.randn(3, 4), torch.randn(0, 1)]
    got = round_trip(client, rows)
    assert got.is_nested and got.layout is torch.strided
    assert_same(rows_of(got), rows)
    assert got.is_contiguous() and got.to_padded_tensor(0.0).shape == (3, 3, 4)
    assert_same(rows_of(pickle.loads(pickle.dumps(got * 1))), rows)


def test_rows_of_different_ranks_come_back_as_a_stack_of_tensors(client):
    rows = [torch.tensor(1), torch.ones(2), torch.ones(2, 2)]
    assert_same(round_trip(client, rows).tolist(), rows)


# Dtypes


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        (torch.int32, torch.int64, torch.int64),
        (torch.int64, torch.float32, torch.float32),
        (torch.bool, torch.int8, torch.int8),
        (torch.uint8, torch.int8, torch.int16),
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.uint16, torch.int8, torch.int32),
        (torch.uint64, torch.int64, torch.int64),
        (torch.float8_e5m2, torch.float32, torch.float32),
        (torch.int32, torch.complex64, torch.complex64),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_different_dtypes_are_promoted_when_no_value_changes(client, first, second, common, layout):
    rows = [torch.tensor([1, 0]).to(first), torch.tensor([3, 4]).to(second)]
    assert_same(rows_of(round_trip(client, rows, layout=layout)), [row.to(common) for row in rows])


@pytest.mark.parametrize(
    ("value", "dtype", "other"),
    [
        (2**53 + 1, torch.int64, torch.float32),
        (2**53 + 1, torch.int64, torch.float64),
        (2**63 - 1, torch.int64, torch.float64),
        (-(2**31), torch.int32, torch.float16),
        (257, torch.int16, torch.bfloat16),
        (2**63, torch.uint64, torch.int64),
        (2**24 + 1, torch.int32, torch.complex64),
    ],
)
def test_a_promotion_that_would_change_a_value_names_the_field_and_both_dtypes(client, value, dtype, other):
    exact = torch.tensor([value], dtype=dtype)
    metas = [client.put({"x": column}, partition_id="p") for column in (exact, torch.ones(1, dtype=other))]
    with pytest.raises(ValueError, match=f"'x'.*{dtype}.*{other}"):
        client.get_data(tq.BatchMeta.concat(metas, validate=False))
    assert_same(client.get_data(metas[0])["x"], exact)


# Whose memory


def test_a_put_leaves_its_argument_as_it_was(wired):
    dense, nested = torch.randn(3, 2, requires_grad=True), jagged([torch.ones(n) for n in (1, 2, 3)])
    resizable, objects = torch.arange(3), [{"a": [1]}, {}, {}]
    data = TensorDict({"z": dense, "j": nested, "r": resizable, "o": NonTensorStack(*objects)}, [3])
    meta = wired.put(data, partition_id="p")
    assert not data.is_locked and not data.is_consolidated() and list(data.keys()) == ["z", "j", "r", "o"]
    assert data["z"] is dense and dense.requires_grad and data["j"] is nested
    data["new"] = torch.ones(3)
    nested.values().zero_()
    resizable.resize_(1000).zero_()
    objects[0]["a"].append(2)
    got = wired.get_data(meta)
    assert got["r"].tolist() == [0, 1, 2] and got["j"].values().all() and got.get("o").tolist()[0] == {"a": [1]}


def test_results_are_the_callers_own_writable_memory(wired):
    frozen = [np.frombuffer(bytes(size), np.uint8) for size in (8, 80_000)]
    objects = [{"arrays": [*frozen, np.zeros(9000)], "tensors": [torch.zeros(2), torch.zeros(9000)]}]
    meta = wired.put({"d": torch.zeros(1, 300_000), "o": objects}, partition_id="p")
    got = wired.get_data(meta.select_samples([0, 0]))
    assert not got.is_locked
    got["d"][0].add_(1)
    first, second = got.get("o").tolist()
    for item in first["arrays"] + first["tensors"]:
        item += 1
    assert not got["d"][1].any() and not any(item.any() for item in second["arrays"] + second["tensors"])
    again = wired.get_data(meta)
    assert_same(again.get("o").tolist(), objects)
    wired.clear_partition("p")
    wired.put({"d": torch.full((1, 300_000), 5.0)}, partition_id="p")
    assert not again["d"].any()


def test_each_field_has_a_buffer_of_its_own_size(client):
    got = client.get_data(client.put({"big": torch.ones(2, 50_000), "small": torch.ones(2)}, partition_id="p"))
    assert got["small"].untyped_storage().nbytes() == 8


# Sizes


def test_an_empty_batch_keeps_its_fields(client):
    data = TensorDict({"x": torch.ones(0, 4, dtype=torch.int16), "n": torch.ones(0), "s": NonTensorData("s")}, [0])
    meta = client.put(data, partition_id="p")
    got = client.get_data(meta)
    assert meta.size == 0 and got.batch_size == (0,) and sorted(got.keys()) == meta.field_names == ["n", "s", "x"]
    assert_same([got["x"], got["n"]], [data["x"], data["n"]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_of_length_zero_keep_their_shape(client, layout):
    rows = [torch.ones(0, 3, dtype=torch.int32)] * 2
    assert_same(rows_of(round_trip(client, jagged(rows), 2, layout=layout)), rows)


@pytest.mark.skipif(not os.environ.get("TQ_TEST_HUGE"), reason="needs 14 GiB of memory: set TQ_TEST_HUGE=1")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_a_cell_over_4_gib_makes_the_round_trip(start_store, transport):
    client = start_store({"client": {"transport": transport}}, memory_per_host="7GiB").client
    count, step = (1 << 29) + 1000, 1 << 24
    got = client.get_data(client.put({"x": torch.arange(count)[None]}, partition_id="p"))["x"]
    assert got.offsets().tolist() == [0, count]
    for first, part in zip(range(0, count, step), got.values().split(step)):
        assert torch.equal(part, torch.arange(first, first + len(part)))


# Devices


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("device", ["cpu", "meta", torch.device("meta")])
def test_tensors_are_delivered_to_the_device(client, device, layout):
    columns = {"n": torch.ones(2), "j": [torch.ones(1), torch.ones(2)], "in": TensorDict({"t": torch.ones(2)}, [2])}
    columns |= {"o": [{"t": (torch.ones(1),)}, torch.ones(1)], "s": ["a", "b"]}
    got = client.get_data(client.put(columns, partition_id="p"), device=device, layout=layout)
    inside, bare = got.get("o").tolist()
    tensors = got["n"], got["j"], got["in", "t"], inside["t"][0], bare
    assert {tensor.device for tensor in tensors} == {torch.device(device)} and got.get("s").tolist() == ["a", "b"]


def test_an_unknown_device_is_refused(client):
    with pytest.raises(tq.InvalidRequest, match="'abacus'"):
        round_trip(client, torch.ones(1), device="abacus")


def test_torchs_default_device_does_not_change_results(client):
    meta = client.put({"x": [torch.ones(1), torch.ones(2)], "e": torch.ones(2, 0)}, partition_id="p")
    with torch.device("meta"):
        results = [client.get_data(meta, layout=layout) for layout in LAYOUTS]
    assert all(column.is_cpu for got in results for column in got.values())


def test_device_buffers_are_copied_range_by_range(wired, monkeypatch):
    """Host tensors stand in for a GPU's."""
    values = noise((3, EXTENT_BYTES // 8 + 5), torch.float32)
    column = tq.Column.dense(values.numpy())
    column.parts = [OnDevice(values.view(-1).view(torch.uint8))]
    meta = wired.put({"x": column}, partition_id="p")
    monkeypatch.setattr("transfer_queue.codec.decode.allocate", lambda n: OnDevice(torch.empty(n, dtype=torch.uint8)))
    assert_same(wired.get_data(meta.select_samples([2, 0]))["x"], values[[2, 0]])
    assert as_tensor(column.parts[0][4:12], torch.int32).tolist() == values.view(torch.int32)[0, 1:3].tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("asynchronous", [False, True])
def test_gpu_copies_follow_the_work_on_the_callers_stream(wired, asynchronous):
    def call(name, *args, **kwargs):
        if asynchronous:
            return asyncio.run(getattr(wired, f"async_{name}")(*args, **kwargs))
        return getattr(wired, name)(*args, **kwargs)

    with torch.cuda.stream(torch.cuda.Stream()):
        dense = torch.zeros(4, 1 << 20, device="cuda")
        for _ in range(2000):  # still queued when the put starts
            dense += 1
        meta = call("put", {"d": dense, "j": jagged([dense[0, :n] for n in (1, 2, 3, 4)])}, partition_id="p")
        got = call("get_data", meta, device="cuda")
        assert got["d"].is_cuda and got["j"].offsets().is_cuda
        assert (got["d"] == 2000).all() and (got["j"].values() == 2000).all()
    assert (wired.get_data(meta)["d"] == 2000).all()


# Generated batches

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(),
    st.text(max_size=5),
    st.binary(max_size=5),
    st.sampled_from(OBJECTS[:-1]),
)
objects = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text(max_size=2) | st.integers(0, 3), inner, max_size=3),
    ),
    max_leaves=5,
)
# Torch can't copy or index the packed four-bit type.
dtypes = st.sampled_from([dtype for name, dtype in DTYPES.items() if "float4" not in name])


@st.composite
def fields(draw, size):
    """A value for each row."""
    kind = draw(st.sampled_from(["objects", "dense", "ragged", "ragged", "several axes", "large"]))
    if kind == "objects":
        return draw(st.lists(objects, min_size=size, max_size=size))
    dtype, seed = draw(dtypes), draw(st.integers(0, 1000))
    if kind == "large":
        sizes = st.sampled_from([0, 16, EXTENT_BYTES // 3, EXTENT_BYTES - 16, EXTENT_BYTES, EXTENT_BYTES + 16])
        return [noise((draw(sizes) // dtype.itemsize,), dtype, seed + row) for row in range(size)]
    shape = draw(st.lists(st.integers(0, 3), min_size=kind != "dense", max_size=4))
    axes = [] if kind == "dense" else [draw(st.integers(0, len(shape) - 1))] if kind == "ragged" else range(len(shape))
    shapes = [[draw(st.integers(0, 4)) if a in axes else n for a, n in enumerate(shape)] for _ in range(size)]
    return [noise(shape, dtype, seed + row) for row, shape in enumerate(shapes)]


@st.composite
def as_column(draw, rows):
    """Any of the ways to write these rows."""
    forms = [list, lambda rows: NonTensorStack(*map(NonTensorData, rows))]
    if isinstance(rows[0], torch.Tensor):
        if len({row.shape for row in rows}) == 1:
            forms.append(torch.stack)
        if rows[0].dim() and len({row.shape[1:] for row in rows}) == 1:
            offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
            forms.append(lambda rows: torch.nested.nested_tensor_from_jagged(torch.cat(rows), offsets))
    return draw(st.sampled_from(forms))(rows)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_generated_batches_make_the_round_trip(wired, data):
    size = data.draw(st.integers(1, 6))
    batch = {f"f{number}": data.draw(fields(size)) for number in range(data.draw(st.integers(1, 3)))}
    edges = sorted({0, size} | data.draw(st.sets(st.integers(0, size))))
    metas = []
    for first, end in itertools.pairwise(edges):
        columns = {field: data.draw(as_column(rows[first:end])) for field, rows in batch.items()}
        later = {field: columns.pop(field) for field in list(columns)[1:] if data.draw(st.booleans())}
        metas.append(wired.put(later, wired.put(columns, partition_id=data.draw(st.sampled_from("pq")))))
    order = data.draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=7))
    names, layout = data.draw(st.sets(st.sampled_from(list(batch)), min_size=1)), data.draw(st.sampled_from(LAYOUTS))
    got = wired.get_data(tq.BatchMeta.concat(metas).select_samples(order).select_fields(names), layout=layout)
    wired.clear_samples(tq.BatchMeta.concat(metas))

    assert got.batch_size == (len(order),) and list(got.keys()) == sorted(names)
    for field in names:
        rows, wanted = rows_of(got.get(field)), [batch[field][row] for row in order]
        if layout == "padded" and isinstance(wanted[0], torch.Tensor):
            assert list(rows[0].shape) == [max(sizes) for sizes in zip(*(row.shape for row in wanted))]
            rows = [row[tuple(map(slice, original.shape))] for row, original in zip(rows, wanted)]
        assert_same(rows, wanted)


def test_many_strings_of_every_header_size_come_back_in_any_order(client):
    texts = ["x" * length for length in (0, 1, 31, 32, 255, 256, 65_535)] * 3
    for column in (texts, [*texts, "y" * 65_536], [*texts, "é"], ["same"] * 20):
        meta = client.put({"text": column}, partition_id="p")
        assert client.get_data(meta[::-1]).get("text").tolist() == column[::-1]


@pytest.mark.parametrize("last", ["c" * 65536, "é" * 65536, "short"], ids=["ascii", "not ascii", "short"])
def test_long_strings_and_bytes_keep_their_values_and_types(wired, last):
    values = ["a\0" * (3 << 20), b"b" * 65536, last]
    assert list(wired.get_data(wired.put({"text": values}, partition_id="p"))["text"]) == values
