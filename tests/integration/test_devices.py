"""Work on our threads follows the caller's stream, and touches no device but the caller's."""

import asyncio
import concurrent.futures
import contextlib
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
import torch

import transfer_queue as tq
from transfer_queue.client.device_scope import capture
from transfer_queue.codec.devices import raw_bytes
from transfer_queue.protocol.limits import EXTENT_BYTES

PLUG_IN = "privateuseone"  # torch's device type for a plug-in such as torch_npu


@dataclass(frozen=True)
class Stream:
    index: int
    name: str = "default"

    @property
    def device(self):
        return torch.device(PLUG_IN, self.index)


class ThreadState(threading.local):
    def __init__(self):
        self.index = 0
        self.streams = {}


class Accelerator:
    """Stands in for a device module, with CUDA's rules: selecting a device makes a context on it."""

    def __init__(self):
        self.state = ThreadState()
        self.contexts = set()
        self.streams_of_copies = []
        self.initialized = True

    def is_initialized(self):
        return self.initialized

    def current_device(self):
        return self.state.index

    def set_device(self, index):
        self.state.index = index
        self.contexts.add(index)

    @contextlib.contextmanager
    def device(self, index):
        former = self.state.index
        self.set_device(index)
        yield
        self.state.index = former

    def current_stream(self, device=None):
        assert self.initialized
        index = self.state.index
        if device is not None:
            index = device.index
        return self.state.streams.get(index, Stream(index))

    def set_stream(self, stream):
        if stream.index != self.state.index:
            self.set_device(stream.index)
        self.state.streams[stream.index] = stream


class OnDeviceThree(torch.Tensor):
    """Host memory that says it is on the stand-in's device 3, and notes the stream of each copy."""

    is_cpu = False
    device = torch.device(PLUG_IN, 3)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            accelerator = getattr(torch, PLUG_IN)
            accelerator.streams_of_copies.append(accelerator.current_stream(cls.device))
        return super().__torch_function__(function, types, args, kwargs)


@pytest.fixture
def accelerator(monkeypatch):
    """Registered as torch registers a plug-in's module, but only for one test."""
    module = Accelerator()
    monkeypatch.setattr(torch, PLUG_IN, module, raising=False)
    monkeypatch.setitem(sys.modules, f"torch.{PLUG_IN}", module)
    return module


def on_new_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def test_a_scope_lends_the_callers_stream_to_any_thread_and_then_takes_it_back(accelerator):
    accelerator.set_stream(Stream(3, "side"))
    scope = capture()

    def streams_seen():
        seen = []
        for _ in range(2):
            with scope, scope:
                seen.append(accelerator.current_stream())
            seen.append(accelerator.current_stream(Stream(3).device))
        return seen, accelerator.current_device()

    with scope:
        assert on_new_thread(streams_seen) == ([Stream(3, "side"), Stream(3)] * 2, 0)
    assert accelerator.current_stream() == Stream(3, "side")
    assert accelerator.contexts == {3}


def test_a_caller_that_never_chose_a_device_causes_no_context(accelerator):
    scope = capture()

    def current_stream():
        with scope:
            return accelerator.current_stream()

    assert on_new_thread(current_stream) == Stream(0)
    assert accelerator.contexts == set()


def test_an_accelerator_that_is_not_initialised_is_left_alone(accelerator):
    accelerator.initialized = False
    with capture():
        assert accelerator.contexts == set()


def test_a_put_copies_on_the_callers_stream_on_any_accelerator(client, accelerator):
    values = torch.arange(EXTENT_BYTES).view(4, -1)  # eight extents, so several threads copy
    accelerator.set_stream(Stream(3, "side"))
    column = tq.Column.dense(values.numpy())
    column.parts = [raw_bytes(values.as_subclass(OnDeviceThree))]
    # The put runs on a thread that has the default stream, as the copying threads do.
    meta = on_new_thread(lambda: client.put({"x": column}, partition_id="p"))
    assert set(accelerator.streams_of_copies) == {Stream(3, "side")}
    assert accelerator.contexts == {3}
    assert torch.equal(client.get_data(meta, layout="auto")["x"], values)


RANK_ON_GPU_ONE = """
import asyncio, torch, transfer_queue as tq

torch.cuda.set_device(1)
tq.init()
values = torch.ones(4, 1 << 20, device="cuda")
asyncio.run(tq.async_kv_batch_put(list("abcd"), "p", {"x": values}))
got = asyncio.run(tq.async_kv_batch_get(list("abcd"), "p", device="cuda"))
assert got["x"].device == values.device
assert not torch._C._cuda_hasPrimaryContext(0)
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_async_calls_on_one_gpu_make_no_context_on_another(store):
    subprocess.run([sys.executable, "-c", RANK_ON_GPU_ONE], check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_tensor_in_a_tag_follows_the_callers_stream_and_comes_back_on_the_cpu(store):
    with torch.cuda.stream(torch.cuda.Stream()):
        counts = torch.zeros(1 << 20, device="cuda")
        for _ in range(2000):  # still queued when the put starts
            counts += 1
        asyncio.run(tq.async_kv_put("a", "p", tag={"counts": counts[:2]}))
    stored = tq.kv_list("p")["p"]["a"]["counts"]
    assert stored.is_cpu
    assert stored.tolist() == [2000, 2000]
