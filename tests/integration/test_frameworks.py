"""What other programs import from us, look for, or pass to `init`."""

import importlib
import importlib.resources
import importlib.util
import subprocess
import sys
import warnings

import pytest
import torch
from omegaconf import OmegaConf

import transfer_queue as tq


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("client", ["AsyncTransferQueueClient", "TransferQueueClient"]),
        ("dataloader.streaming_dataloader", ["StreamingDataLoader"]),
        ("dataloader.streaming_dataset", ["StreamingDataset"]),
        ("metadata", ["BatchMeta", "KVBatchMeta"]),
        ("utils.utils", ["get_placement_group"]),
    ],
)
def test_an_inner_path_gives_the_same_object_as_the_top_level(module, names):
    for name in names:
        assert getattr(importlib.import_module(f"transfer_queue.{module}"), name) is getattr(tq, name)


def test_unirl_imports_get_placement_group_from_the_top_level():
    subprocess.run([sys.executable, "-c", "from transfer_queue import get_placement_group"], check=True)


def test_get_logger_prints_each_line_once_at_its_level():
    script = """
from transfer_queue.utils.logging_utils import get_logger

get_logger("mine", "INFO")
get_logger("mine", "INFO").info("once")
get_logger("mine", "INFO").debug("never")
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert said.count("once") == 1 and "never" not in said


def test_nemo_rl_finds_no_actors_to_install_another_store_into():
    assert not hasattr(importlib.import_module("transfer_queue.controller"), "TransferQueueController")
    assert importlib.util.find_spec("transfer_queue.storage") is None  # and so is `storage.simple_storage`


def test_nemo_rl_is_told_that_a_scalar_field_comes_back_with_no_extra_axis(client):
    assert importlib.import_module("transfer_queue.metadata")._nrl_scalar_schema_patched is True
    meta = client.put({"reward": torch.ones(3)}, partition_id="p")
    assert client.get_data(meta)["reward"].shape == (3,)


def test_nemo_rl_merges_its_settings_over_the_packaged_ones_in_every_process(start_store):
    packaged = OmegaConf.create(importlib.resources.files("transfer_queue").joinpath("config.yaml").read_text())
    conf = OmegaConf.merge(packaged, {"controller": {"polling_mode": True}})
    start_store(OmegaConf.to_container(conf))
    tq.close()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert tq.init(conf).controller.polling_mode


def test_verl_attaches_with_its_whole_default_block_to_a_store_with_other_settings(start_store):
    start_store({"controller": {"sampler": tq.GRPOGroupNSampler(2)}})
    tq.close()
    backend = {
        "storage_backend": "SimpleStorage",
        "SimpleStorage": {"total_storage_size": 100_000, "num_data_storage_units": 8},
        "MooncakeStore": {"auto_init": False},
    }
    conf = OmegaConf.create({"enable": True, "metrics": {"enabled": False, "port": 0}, "backend": backend})
    with pytest.warns(UserWarning, match="num_data_storage_units is 'auto', not 8"):
        tq.init(conf)
    tq.kv_put("k", "p", {"x": 1})
    assert tq.kv_list() == {"p": {"k": {}}}
