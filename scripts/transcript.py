"""Plays seeded random calls on a fresh store and prints each with its result.

    python scripts/transcript.py --seed 1 > ours.txt

Run it again where TransferQueue 0.1.11 provides `transfer_queue`, and compare. Only the last section should
differ: the random calls keep to what both stores promise, and that section shows where they part.
"""

import argparse
import asyncio
import logging
import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
import torch
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict

import transfer_queue as tq

FIELDS = ["dense", "ragged", "scalar", "text"]
TASKS = {"reward": ["scalar"], "train": ["ragged", "dense"], "log": ["text"]}
PARTITIONS = ["a", "b"]
GROUP = RANKS = 2


def show(value: Any) -> str:
    if isinstance(value, tq.BatchMeta):
        fields = {name: describe_field(value, name) for name in value.field_names} if value.size else {}
        return f"rows{value.global_indexes} ready{value.production_status.tolist()} {fields} {show(value.custom_meta)}"
    if isinstance(value, tq.KVBatchMeta):
        return f"keys{value.keys} in {value.partition_id} {value.fields} {show(value.tags)}"
    if isinstance(value, NonTensorStack):
        return f"objects{value.tolist()}"
    if isinstance(value, TensorDict):
        return f"batch{list(value.batch_size)}{show(dict(value.items()))}"
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return f"{value.layout}:{value.dtype}{[row.tolist() for row in value.unbind()]}"
        return f"{value.dtype}{value.tolist()}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(show, value)) + "]"
    return repr(value)


def describe_field(meta: Any, name: str) -> str:
    if not meta.is_ready:
        return "unready"
    schema = meta.field_schema[name]
    shapes = [shape if shape is None else list(shape) for shape in meta.get_shapes(name)]
    return f"{schema['dtype']} nested={schema['is_nested']} object={schema['is_non_tensor']} {shapes}"


def record(label: str, call: Callable[[], Any], promised: type[Exception] = ValueError) -> Any:
    """Prints a call's outcome. An error of the promised kind goes by that name, whatever its subclass."""
    try:
        result = call()
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        print(f"{label} raises {(promised if isinstance(error, promised) else type(error)).__name__}")
        return None
    print(f"{label} -> {show(result)}")
    return result


def by_id(meta: Any) -> Any:
    """TransferQueue lists a partition's rows in no particular order."""
    return meta.select_samples(sorted(range(len(meta)), key=meta.global_indexes.__getitem__))


def batch_of(**columns: Any) -> TensorDict:
    return TensorDict(columns, batch_size=[len(next(iter(columns.values())))])


class Player:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.client = tq.get_client()

    def call(self, owner: Any, name: str, *arguments: Any, **options: Any) -> Any:
        """Makes the call in its blocking or its async form."""
        is_async = self.rng.random() < 0.3
        name = f"async_{name}" if is_async else name
        call = partial(getattr(owner, name), *arguments, **options)
        label = f"{name}{show(arguments)}{show(options) if options else ''}"
        return record(label, (lambda: asyncio.run(call())) if is_async else call)

    def some(self, items: list[Any], most: int = 4) -> list[Any]:
        return self.rng.sample(items, self.rng.randint(1, min(most, len(items))))

    def batch(self, rows: int) -> TensorDict:
        numbers = [self.rng.randrange(100) for _ in range(rows)]
        ragged = [torch.arange(1 + number % 3, dtype=torch.int32) + number for number in numbers]
        everything = batch_of(
            dense=torch.tensor([[number, -number] for number in numbers], dtype=torch.float32),
            ragged=torch.nested.as_nested_tensor(ragged, layout=torch.jagged),
            scalar=torch.tensor(numbers),
            text=NonTensorStack(*(f"t{number}" for number in numbers)),
        )
        return everything.select(*self.some(FIELDS))

    def tags(self, rows: int) -> list[dict[str, Any]]:
        values = {"total_lengths": range(1, 50), "status": ["new", "done", None], "deep": [{"a": [1]}, {"b": 0.5}]}
        return [{key: self.rng.choice(values[key]) for key in self.some(list(values), 2)} for _ in range(rows)]

    def play(self, moves: list[Callable[[str], None]], steps: int) -> None:
        for _ in range(steps):
            self.rng.choice(moves)(self.rng.choice(PARTITIONS))


class RowPlayer(Player):
    """The client's calls, on whole groups. No row is added after a clear, where TransferQueue would reuse its id."""

    def __init__(self, rng: random.Random, sampler: Any) -> None:
        super().__init__(rng)
        self.sampler = sampler
        self.held: dict[str, list[Any]] = {partition: [] for partition in PARTITIONS}
        self.oldest_replayable = self.batch_index = 0

    def run(self, steps: int) -> None:
        moves = [self.take, self.take, self.take, self.add_fields, self.tag, self.read, self.status, self.reset]
        self.play([*moves, self.put, self.put, self.put, self.reserve], steps)
        self.play([*moves, self.clear], steps // 2)
        for partition in PARTITIONS:
            self.call(self.client, "clear_partition", partition)
            self.call(self.client, "get_partition_list")

    def put(self, partition: str) -> None:
        data = self.batch(GROUP * self.rng.randint(1, 2))
        self.held[partition].append(self.call(self.client, "put", data, partition_id=partition))

    def reserve(self, partition: str) -> None:
        data = self.batch(GROUP)
        meta = self.client.get_meta(list(data.keys()), GROUP, partition, mode="insert")
        self.status(partition)
        self.held[partition].append(self.call(self.client, "put", data, meta))

    def one_held(self, partition: str) -> list[Any]:
        return self.some(self.held[partition], 1) if self.held[partition] else []

    def add_fields(self, partition: str) -> None:
        for meta in self.one_held(partition):
            self.call(self.client, "put", self.batch(len(meta)), meta)

    def tag(self, partition: str) -> None:
        for meta in self.one_held(partition):
            meta.update_custom_meta(self.tags(len(meta)))
            self.call(self.client, "set_custom_meta", meta)

    def read(self, partition: str) -> None:
        for meta in self.one_held(partition):
            rows = self.rng.choices(range(len(meta)), k=self.rng.randint(1, 3))
            self.call(self.client, "get_data", meta.select_samples(rows).select_fields(self.some(meta.field_names)))

    def take(self, partition: str) -> None:
        task = self.rng.choice(list(TASKS))
        self.batch_index += 1
        index = self.rng.randint(max(self.oldest_replayable, self.batch_index - 6), self.batch_index)

        def arguments(rank: int) -> tuple[Any, ...]:
            sampling = {"dp_rank": rank, "batch_index": index, "task_name": task, "partition_id": partition}
            return TASKS[task], GROUP, partition, "fetch", task, sampling

        if isinstance(self.sampler, tq.SeqlenBalancedSampler):
            # Which rank gets which of two groups is not promised.
            shares = (self.client.get_meta(*arguments(rank)).global_indexes for rank in range(RANKS))
            record(f"shares{show(arguments(0))}", lambda: sorted(shares))
        elif meta := self.call(self.client, "get_meta", *arguments(self.rng.randrange(RANKS))):
            self.call(self.client, "get_data", meta)

    def status(self, partition: str) -> None:
        task, fields = self.rng.choice(list(TASKS)), [self.rng.choice(FIELDS)]
        self.call(self.client, "get_consumption_status", task, partition)
        self.call(self.client, "check_consumption_status", task, partition)
        if any(fields[0] in meta.field_names for meta in self.held[partition]):
            self.call(self.client, "get_production_status", fields, partition)
            self.call(self.client, "check_production_status", fields, partition)
            record(f"force_fetch{fields}", lambda: by_id(self.client.get_meta(fields, 1, partition, "force_fetch")))

    def reset(self, partition: str) -> None:
        self.call(self.client, "reset_consumption", partition, self.rng.choice([None, *TASKS]))

    def clear(self, partition: str) -> None:
        for meta in self.one_held(partition):
            self.call(self.client, "clear_samples", meta)
            self.held[partition].remove(meta)
            self.oldest_replayable = self.batch_index + 1


class KeyPlayer(Player):
    """The key-value calls. Gets name only keys that exist."""

    def run(self, steps: int) -> None:
        self.play([self.put_one, self.put_many, self.put_many, self.get, self.get, self.listing, self.clear], steps)

    def keys(self) -> list[str]:
        return self.some([f"k{number}" for number in range(8)])

    def contents(self, rows: int) -> tuple[Any, Any]:
        fields, tags = self.batch(rows), self.tags(rows)
        return self.rng.choice([(fields, tags), (fields, None), (None, tags)])

    def put_one(self, partition: str) -> None:
        fields, tags = self.contents(1)
        if fields is not None and "ragged" not in fields and self.rng.random() < 0.7:
            fields = {name: fields[name][0] for name in fields.sorted_keys}
        self.call(tq, "kv_put", self.keys()[0], partition, fields, tags and tags[0])

    def put_many(self, partition: str) -> None:
        keys = self.keys()
        meta = self.call(tq, "kv_batch_put", keys, partition, *self.contents(len(keys)))
        if meta and meta.fields:
            self.call(tq, "kv_batch_get_by_meta", meta, self.rng.choice([None, self.some(FIELDS, 1)]))

    def get(self, partition: str) -> None:
        if listed := list(tq.kv_list(partition).get(partition, ())):
            keys = self.rng.choices(listed, k=self.rng.randint(1, 3))
            self.call(tq, "kv_batch_get", keys, partition, self.rng.choice([None, "dense", self.some(FIELDS)]))
            meta = self.client.kv_retrieve_meta(keys, partition)
            found = partial(self.client.kv_retrieve_keys, meta.global_indexes, partition)
            record(f"kv_retrieve_meta{keys}", lambda: [found(), meta.field_names, meta.is_ready, meta.custom_meta])

    def listing(self, partition: str) -> None:
        self.call(tq, "kv_list", self.rng.choice([None, partition]))

    def clear(self, partition: str) -> None:
        self.call(tq, "kv_clear", self.keys(), partition)


def play_mistakes() -> None:
    client, two = tq.get_client(), batch_of(x=torch.arange(2))
    meta = tq.kv_batch_put(["a", "b"], "mistakes", two)
    tq.kv_put("bare", "mistakes", tag={})
    record("put of nothing", lambda: tq.kv_put("a", "mistakes"))
    record("put of a list", lambda: tq.kv_put("a", "mistakes", [1]))
    record("put of two rows at one key", lambda: tq.kv_put("a", "mistakes", two))
    record("put at a number", lambda: tq.kv_put(1, "mistakes", tag={"a": 1}), TypeError)
    record("put of too few rows", lambda: tq.kv_batch_put(["a", "b", "c"], "mistakes", two))
    record("put of too few tags", lambda: tq.kv_batch_put(["a", "b"], "mistakes", two, [{}]))
    record("put at one key twice", lambda: tq.kv_batch_put(["a", "a"], "mistakes", two))
    record("put to nowhere", lambda: client.put(two))
    record("put through an empty meta", lambda: client.put(two, tq.BatchMeta.empty()))
    record("get of an unknown key", lambda: tq.kv_batch_get(["unknown"], "mistakes"))
    record("get from an unknown partition", lambda: tq.kv_batch_get(["a"], "unknown"))
    record("get of a key without fields", lambda: tq.kv_batch_get(["bare"], "mistakes"))
    record("get of a field outside the meta", lambda: tq.kv_batch_get_by_meta(meta, "y"))
    record("get through an empty meta", lambda: client.get_data(tq.BatchMeta.empty()))
    record("take without a task", lambda: client.get_meta(["x"], 2, "mistakes"), RuntimeError)
    record("take in an unknown mode", lambda: client.get_meta(["x"], 2, "mistakes", "steal", "t"), RuntimeError)
    record("status of an unknown field", lambda: client.get_production_status(["y"], "mistakes"))
    record("status of an unknown partition", lambda: client.get_consumption_status("t", "unknown"))
    record("key of an unknown row", lambda: client.kv_retrieve_keys([10**6], "mistakes"))
    record("reset of an unknown partition", lambda: client.reset_consumption("unknown"))
    record("clear of an unknown partition", lambda: client.clear_partition("unknown"))
    record("list of an unknown partition", lambda: tq.kv_list("unknown"))


def play_differences() -> None:
    client = tq.get_client()
    tq.kv_put("a", "kinds", {"pair": (1, 2), "position_ids": torch.ones(4, 3), "n": torch.tensor([2**53 + 1])})
    tq.kv_put("b", "kinds", {"n": torch.tensor([0.5])})
    record("a tuple", lambda: tq.kv_batch_get(["a"], "kinds", "pair"))
    record("offsets of one (4, 3) row", lambda: tq.kv_batch_get(["a"], "kinds")["position_ids"].offsets())
    record("dtypes that can't be joined", lambda: tq.kv_batch_get(["a", "b"], "kinds", "n"))
    record("a missing key among others", lambda: tq.kv_batch_get(["missing", "b"], "kinds"))
    record("a clear of no keys", lambda: tq.kv_clear([], "kinds"))

    tq.kv_put("a", "tags", tag={"status": "new"})
    earlier = client.kv_retrieve_meta(["a"], "tags")
    tq.kv_put("a", "tags", tag={"status": "done"})
    client.put(batch_of(x=torch.ones(1)), earlier)
    record("a tag after a put through an earlier meta", lambda: tq.kv_list("tags"))


def start_store(sampler: Any) -> None:
    settings = {"controller": {"sampler": sampler, "polling_mode": True}}
    tq.init(OmegaConf.create(settings, flags={"allow_objects": True}))


def play_everything(seed: int, steps: int) -> None:
    samplers = [
        tq.SequentialSampler(),
        tq.GRPOGroupNSampler(GROUP),
        tq.RankAwareSampler(),
        tq.SeqlenBalancedSampler(GROUP, RANKS),
    ]
    for sampler in samplers:
        name = type(sampler).__name__
        print(f"# Rows, with {name}")
        start_store(sampler)
        RowPlayer(random.Random(f"{seed} {name}"), sampler).run(steps)
        tq.close()
    start_store("SequentialSampler")
    print("# Keys")
    KeyPlayer(random.Random(f"{seed} keys")).run(2 * steps)
    print("# Mistakes")
    play_mistakes()
    print("# Deliberate differences")
    play_differences()
    tq.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=80, help="random moves per section, roughly")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)
    play_everything(arguments.seed, arguments.steps)


if __name__ == "__main__":
    main()
