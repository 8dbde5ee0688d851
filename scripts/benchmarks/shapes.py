"""Puts and gets of many shapes. Every get is checked, and includes one pass over its tensors' bytes."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import main, median, start_store, timed
from tensordict import NonTensorStack, TensorDict

import transfer_queue as tq

Results = Iterator[tuple[Any, ...]]
IS_OURS = hasattr(tq, "ShardedLoader")
MIB = 1 << 20
rng = random.Random(11)


def values(column: torch.Tensor) -> torch.Tensor:
    return column.values() if column.is_nested else column


def touched(batch: TensorDict) -> TensorDict:
    for column in batch.values():
        if isinstance(column, torch.Tensor):
            values(column).reshape(-1).view(torch.uint8).numpy().max()
    return batch


def check(got: TensorDict, written: TensorDict) -> None:
    for field, column in got.items():
        for row in (0, len(got) // 2, len(got) - 1):
            if isinstance(column, torch.Tensor):
                want = written[field][row]
                assert torch.equal(column[row][tuple(map(slice, want.shape))], want), field
            else:
                assert repr(column[row].data) == repr(written.get(field)[row].data), field


def round_trip(
    name: str, batch: TensorDict, repeats: int = 5, read: Callable[[Any], TensorDict] | None = None
) -> Results:
    """The median after one round of warming up."""
    client, puts, gets = tq.get_client(), [], []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        meta = client.put(batch, partition_id="p")
        puts.append(time.perf_counter() - started)
        started = time.perf_counter()
        got = touched((read or client.get_data)(meta))
        gets.append(time.perf_counter() - started)
        check(got, batch)
        del got
        client.clear_partition("p")
        time.sleep(0.05)
    if read is None:
        yield f"{name}: put", statistics.median(puts[1:])
    yield f"{name}: get", statistics.median(gets[1:])


def dense(rows: int, fields: int, nbytes: int) -> TensorDict:
    return TensorDict({f"f{n}": torch.rand(rows, nbytes // rows // fields // 4) for n in range(fields)}, [rows])


def ragged(rows: int, *outer: int) -> TensorDict:
    tensors = [torch.randint(99, (*outer, rng.randint(64, 4096))) for _ in range(rows)]
    offsets = torch.tensor([0, *(tensor.shape[-1] for tensor in tensors)]).cumsum(0)
    jagged = torch.nested.nested_tensor_from_jagged(torch.cat(tensors, -1), offsets, jagged_dim=len(outer) + 1)
    return TensorDict({"position_ids": jagged}, [rows])


def huge() -> Results:
    start_store()
    yield from round_trip("one 4 GiB batch", dense(4096, 4, 4096 * MIB), repeats=1)


def fields() -> Results:
    start_store()
    for count in (1, 8, 64):
        yield from round_trip(f"128 MiB in {count} fields", dense(1024, count, 128 * MIB))


def small_rows() -> Results:
    start_store()
    yield from round_trip("100,000 rows of 32 bytes", dense(100_000, 1, 3_200_000), repeats=3)


def objects() -> Results:
    start_store()
    texts = NonTensorStack(*(rng.randbytes(64 << 10).hex() for _ in range(512)))
    yield from round_trip("512 strings of 128 KiB", TensorDict({"text": texts}, [512]))
    images = [{"pixels": torch.rand(3, 224, 224), "grid": torch.tensor([1, 16, 16])} for _ in range(128)]
    yield from round_trip("128 dicts with an image", TensorDict({"inputs": NonTensorStack(*images)}, [128]))


def layouts() -> Results:
    """The other package has no layouts, so there the caller converts."""
    start_store()
    client = tq.get_client()
    yield from round_trip("1,024 rows of (4, L)", ragged(1024, 4))

    def padded(meta: Any) -> TensorDict:
        if IS_OURS:
            return client.get_data(meta, layout="padded")
        return TensorDict({f: column.to_padded_tensor(0) for f, column in client.get_data(meta).items()}, [len(meta)])

    def stacked(meta: Any) -> TensorDict:
        if IS_OURS:
            return client.get_data(meta, layout="auto")
        return TensorDict(
            {f: values(column).view(len(meta), -1) for f, column in client.get_data(meta).items()}, [len(meta)]
        )

    yield from round_trip("4,096 ragged rows, padded", ragged(4096), read=padded)
    yield from round_trip("128 MiB, auto", dense(1024, 8, 128 * MIB), read=stacked)


def selections() -> Results:
    start_store()
    client, batch = tq.get_client(), dense(20_000, 20, 320 * MIB)
    meta, some = client.put(batch, partition_id="p"), rng.sample(range(20_000), 200)
    for name, part, written in (
        ("one field out of 20", meta.select_fields(["f7"]), batch),
        ("a random 1% of 20,000 rows", meta.select_samples(some), batch[some]),
    ):
        check(client.get_data(part), written)
        yield f"{name}: get", median(lambda part=part: touched(client.get_data(part)), 5)


def keys() -> Results:
    start_store()
    for first in range(0, 100_000, 10_000):
        names = [f"key-{n}" for n in range(first, first + 10_000)]
        tq.kv_batch_put(names, "listed", tags=[{"status": "done", "step": n} for n in range(10_000)])
    assert len(tq.kv_list("listed")["listed"]) == 100_000
    yield "kv_list of 100,000 keys", median(lambda: tq.kv_list("listed"), 5)
    batch, names = dense(1000, 4, 32 * MIB), [str(n) for n in range(1000)]
    for row, name in enumerate(names):
        tq.kv_batch_put([name], "p", batch[row : row + 1])
    check(tq.kv_batch_get(names, "p"), batch)
    yield "rows of 1,000 separate puts: get", median(lambda: touched(tq.kv_batch_get(names, "p")), 5)


def first_calls() -> Results:
    import ray

    start_store()

    @ray.remote(max_calls=1)
    def newcomer(key: str) -> float:
        """The import counts, since this package leaves most of it until the first call."""
        row = {"ids": torch.arange(128)}
        TensorDict({"warm": torch.nested.as_nested_tensor([row["ids"]], layout=torch.jagged)}, [1])
        started = time.perf_counter()
        import transfer_queue as tq

        tq.init()
        tq.kv_put(key, "p", row)
        assert torch.equal(tq.kv_batch_get(key, "p")["ids"][0], row["ids"])
        return time.perf_counter() - started

    yield (
        "a new process: import, init, put and get",
        statistics.median(ray.get(newcomer.remote(str(n))) for n in range(3)),
    )


def tenfold() -> Results:
    start_store()
    yield from round_trip("1,280 MiB in 8 fields", dense(10_240, 8, 1280 * MIB), repeats=3)
    yield from round_trip("1,000,000 rows of 32 bytes", dense(1_000_000, 1, 32_000_000), repeats=3)
    yield from round_trip("10,240 rows of (4, L)", ragged(10_240, 4), repeats=3)


def in_place() -> Results:
    """Writing to a mapped result makes the kernel copy each page that is written."""
    start_store()
    client = tq.get_client()
    meta = client.put(dense(1024, 1, 160 * MIB), partition_id="p")

    def after_a_get(action: Callable[[torch.Tensor], object]) -> float:
        return median(lambda: action(client.get_data(meta, layout="auto")["f0"]), 7)

    yield "160 MiB: a get alone", after_a_get(lambda result: None)
    yield "160 MiB: a get, and one pass that reads it", after_a_get(lambda result: result.numpy().max())
    yield "160 MiB: a get, and add_ on one row", after_a_get(lambda result: result[7].add_(1))
    yield "160 MiB: a get, and add_ on all of it", after_a_get(lambda result: result.add_(1))
    yield "160 MiB: a get, and add into a new tensor", after_a_get(lambda result: result + 1)
    own = torch.rand(40 * MIB)
    yield "160 MiB: add_ on an ordinary tensor", median(lambda: own.add_(1), 7)
    yield "160 MiB: clone of an ordinary tensor", median(own.clone, 7)


def limit() -> Results:
    source = np.ones(160 * MIB, np.uint8)
    time.sleep(15)  # a virtual machine may hand idle pages back to its host, which makes first calls dear
    yield "this machine: copying 160 MiB into memory not used lately", timed(source.copy)
    for size in (128, 4096):
        source, target = np.ones(size * MIB, np.uint8), np.ones(size * MIB, np.uint8)
        yield f"this machine: copying {size:,} MiB, one thread", median(lambda s=source, t=target: np.copyto(t, s), 3)
        del target
        yield f"this machine: the same into new memory, {size:,} MiB", min(timed(source.copy) for _ in range(3))


if __name__ == "__main__":
    main([huge, fields, small_rows, objects, layouts, selections, keys, first_calls], [tenfold, in_place, limit])
