"""Settings, and attaching to a deployment without Ray."""

import importlib.resources
import pickle
import socket
import subprocess
import sys
import warnings

import pytest
import torch
from omegaconf import OmegaConf
from support import intact, numbered

import transfer_queue as tq
from transfer_queue.config import checked, defaults_file, packaged, resolve
from transfer_queue.config.catalog import declared
from transfer_queue.config.samplers import make_sampler


def storage(**settings):
    return {"backend": {"SimpleStorage": settings}}


@pytest.fixture
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def test_the_defaults():
    config = OmegaConf.create(resolve())
    assert config.metrics == {"enabled": False, "port": 0} and config.controller.polling_mode is False
    units = config.backend.SimpleStorage
    assert (units.total_storage_size, units.num_data_storage_units, units.required_node_resource) == (
        None,
        "auto",
        None,
    )
    assert (config.client.layout, config.client.timeout) == ("jagged", 60)


def test_the_packaged_file_holds_the_declared_defaults():
    text = importlib.resources.files("transfer_queue").joinpath("config.yaml").read_text(encoding="utf-8")
    assert text == defaults_file.render(), "run `python -m transfer_queue.config.defaults_file`"
    assert OmegaConf.to_container(OmegaConf.create(text)) == packaged()


def test_every_setting_says_what_it_means():
    assert [path for path, setting in declared().items() if not setting.meaning] == []


def test_the_declaration_loads_nothing_heavy():
    heavy = {"omegaconf", "yaml", "numpy", "torch", "ray"}
    code = f"import sys, transfer_queue.config.settings; sys.exit(' '.join(sys.modules.keys() & {heavy}) or None)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_dict_a_dictconfig_and_a_file_merge_alike_and_are_not_changed(tmp_path):
    given = {**storage(total_storage_size=5), "client": {"ragged_axis": {"mine": 1}}}
    OmegaConf.save(given, path := tmp_path / "conf.yaml")
    results = [resolve(source) for source in (given, OmegaConf.create(given), path, str(path))]
    assert all(result == results[0] for result in results) and given["backend"]["SimpleStorage"].keys() == {
        "total_storage_size"
    }
    assert results[0]["client"]["ragged_axis"] == {"position_ids": -1, "mine": 1}
    assert resolve()["client"]["ragged_axis"] == {"position_ids": -1}


@pytest.mark.parametrize("text", ["\ufeffclient:\r\n  timeout: 1e1\r\n", "metrics:\nname:\nclient: {timeout: 10} # é"])
def test_a_file_as_people_save_it_is_read(tmp_path, text):
    (path := tmp_path / "conf.yaml").write_bytes(text.encode())
    assert resolve(path) == resolve({"client": {"timeout": 10}})


@pytest.mark.parametrize("text", ["- a list", "a: [", "client: {timeout: '${nowhere}'}", "a: 1\na: 2", "7"])
def test_a_file_that_is_no_mapping_of_settings_is_refused(tmp_path, text):
    (path := tmp_path / "conf.yaml").write_text(text)
    with pytest.raises(tq.ConfigError):
        resolve(path)


def test_verls_block_is_accepted(no_warnings):
    trainer = OmegaConf.create(
        {
            "nodes": 4,
            "transfer_queue": {
                "enable": True,
                "metrics": {"enabled": False, "endpoint": None},
                "backend": {
                    "storage_backend": "SimpleStorage",
                    "SimpleStorage": {"total_storage_size": 1e5, "num_data_storage_units": "${nodes}"},
                    "MooncakeStore": {"device_name": "???", "metadata_server": "${oc.env:NOT_SET_ANYWHERE}"},
                    "RayStore": None,
                },
            },
        },
        flags={"struct": True, "readonly": True},
    )
    units = checked(resolve(trainer.transfer_queue)).backend.storage
    assert (units.total_storage_size, units.num_data_storage_units) == (100_000, 4)


@pytest.mark.parametrize(
    ("conf", "words"),
    [
        ({"backend": {"storage_backend": "MooncakeStore"}}, "MooncakeStore"),
        ({"contoller": {}}, "did you mean controller"),
        ({"controller": {"poling_mode": True}}, "did you mean controller.polling_mode"),
        ({"backend": {"simplestorage": {}}}, "did you mean backend.SimpleStorage"),
        (storage(num_storage_units=4), "did you mean backend.SimpleStorage.num_data_storage_units"),
        ({"total_storage_size": 4}, "did you mean backend.SimpleStorage.total_storage_size"),
        (storage(num_data_storage_units=0), "num_data_storage_units"),
        (storage(total_storage_size=1.5), "total_storage_size"),
        (storage(memory_per_host="lots"), "memory_per_host"),
        (storage(replicas=3, num_data_storage_units=2), "replicas"),
        ({"ports": "20099-20000"}, "ports must be FIRST-LAST"),
        ({"metrics": True}, "metrics is a group"),
        ({"client": {"layout": "dense"}}, "client.layout"),
        ({"controller": {"sampler": "Nope"}}, "Could not find sampler Nope"),
        ({"controller": {"sampler": "no.such.Sampler"}}, "Could not find sampler no.such"),
        ({"controller": {"sampler": dict}}, "BaseSampler"),
        ({"controller": {"samplers": {"t": {"name": "GRPOGroupNSampler", "n": 1}}}}, "GRPOGroupNSampler"),
        (["client"], "not list"),
    ],
)
def test_a_wrong_setting_is_named(conf, words):
    with pytest.raises(tq.ConfigError, match=words):
        resolve(conf)


def test_other_unknown_keys_are_kept_with_a_warning():
    with pytest.warns(UserWarning, match="controller.owner"):
        assert resolve({"controller": {"owner": "me"}})["controller"]["owner"] == "me"


def test_keys_that_only_transferqueue_uses_are_kept_quietly(no_warnings):
    config = resolve(storage(zmq_info=None, ssd_offload={"glibc_mmap_threshold_bytes": 5}))
    assert config["backend"]["SimpleStorage"]["ssd_offload"]["glibc_mmap_threshold_bytes"] == 5


def test_values_from_the_environment_are_given_their_types(monkeypatch):
    monkeypatch.setenv("SOME_NUMBER", "2")
    number = "${oc.env:SOME_NUMBER}"
    conf = {**storage(replicas=number), "client": {"timeout": number}, "controller": {"polling_mode": "false"}}
    config = resolve(OmegaConf.create(conf))
    assert (config["client"]["timeout"], config["backend"]["SimpleStorage"]["replicas"]) == (2, 2)
    assert config["controller"]["polling_mode"] is False


@pytest.mark.parametrize(
    "spec",
    [
        "GRPOGroupNSampler",
        "transfer_queue.sampler.GRPOGroupNSampler",
        tq.GRPOGroupNSampler,
        tq.GRPOGroupNSampler(),
        {"name": "GRPOGroupNSampler", "n_samples_per_prompt": 2},
    ],
)
def test_a_sampler_is_a_name_a_path_a_class_or_an_instance(spec):
    conf = OmegaConf.create({"controller": {"sampler": spec}}, flags={"allow_objects": True})
    assert type(make_sampler(resolve(conf)["controller"]["sampler"])) is tq.GRPOGroupNSampler


def read_two_lengths():
    tq.kv_batch_put(["a", "b"], "p", {"x": [torch.ones(1), torch.ones(2)]})
    return tq.kv_batch_get(["a", "b"], "p")["x"]


@pytest.mark.parametrize("is_attached", [False, True])
def test_client_settings_apply_to_this_process_over_the_deployments(start_store, no_warnings, is_attached):
    store = start_store({"client": {"padding_value": 7, "ragged_axis": {"theirs": 1}}})
    if not is_attached:
        tq.close()
    config = tq.init({"client": {"layout": "padded", "ragged_axis": {"mine": 0}}})
    assert read_two_lengths().tolist() == [[1, 7], [1, 1]]
    assert config.client.layout == "padded"
    assert config.client.ragged_axis == {"position_ids": -1, "theirs": 1, "mine": 0}
    assert tq.init() == config
    assert store.admin.config()["client"]["layout"] == "jagged"

    tq.close()
    tq.init()
    assert read_two_lengths().is_nested


def test_a_ragged_axis_from_the_environment_applies_to_a_process_that_attaches(store, monkeypatch):
    monkeypatch.setenv("SOME_AXIS", "1")
    config = tq.init(OmegaConf.create({"client": {"ragged_axis": {"mine": "${oc.env:SOME_AXIS}"}}}))
    assert config.client.ragged_axis == {"position_ids": -1, "mine": 1}


class Newest(tq.BaseSampler):
    def sample(self, ready_indexes, batch_size, *args, **kwargs):
        return ready_indexes[-batch_size:], ready_indexes[-batch_size:]


@pytest.mark.parametrize(
    ("controller", "words"),
    [
        ({"sampler": tq.GRPOGroupNSampler(4)}, "controller.sampler is .*Sequential.*not .*GRPO"),
        ({"sampler": Newest}, "Newest"),
        ({"sampler": "Nope"}, "Nope"),
        ({"samplers": {"train": "GRPOGroupNSampler"}}, "controller.samplers.train"),
        ({"polling_mode": True}, "controller.polling_mode is False, not True"),
    ],
)
def test_a_controller_setting_that_the_deployment_lacks_is_refused(store, controller, words):
    conf = {"controller": controller, "client": {"layout": "padded"}}
    with pytest.raises(tq.ConfigError, match=words):
        tq.init(conf)
    assert read_two_lengths().is_nested

    tq.close()
    with pytest.raises(tq.ConfigError, match=words):
        tq.init(conf)
    with pytest.raises(tq.NotInitialized):
        tq.get_client()


def test_a_setting_may_be_written_in_another_way_than_the_deployments(start_store, no_warnings):
    groups = {"name": "GRPOGroupNSampler", "n_samples_per_prompt": 4}
    start_store({"controller": {"sampler": groups}}, memory_per_host="1GiB")
    for sampler in (groups, tq.GRPOGroupNSampler(4), groups | {"name": "transfer_queue.GRPOGroupNSampler"}):
        controller = {"sampler": sampler, "samplers": {"train": sampler}, "polling_mode": "false"}
        tq.init({"controller": controller, **storage(memory_per_host=1 << 30)})
    with pytest.raises(tq.ConfigError, match="'n_samples_per_prompt': 8"):
        tq.init({"controller": {"sampler": tq.GRPOGroupNSampler(8)}})


def test_the_returned_config_is_accepted_although_its_sampler_cannot_be_imported(start_store, no_warnings):
    class Local(tq.SequentialSampler):
        pass

    start_store({"controller": {"sampler": Local()}})
    config = tq.init()
    tq.close()
    assert tq.init(config) == config
    assert tq.init({"controller": {"sampler": Local}}) == config


def test_any_other_difference_warns_once_and_changes_nothing(start_store):
    start_store({"controller": {"polling_mode": True}})
    conf = {"controller": {"polling_mode": False}, **storage(replicas=3)}
    with pytest.warns(UserWarning, match="polling_mode is True, not False.*replicas is 'auto', not 3") as caught:
        config = tq.init(conf)
    assert len(caught) == 1
    assert config.controller.polling_mode and config.backend.SimpleStorage.replicas == "auto"


def test_the_effective_config_pickles_can_be_given_again_and_prints_no_token(store, no_warnings):
    client, config = tq.get_client(), pickle.loads(pickle.dumps(tq.init()))
    assert tq.init(config) == config and tq.get_client() is client
    assert resolve(config)["client"] == store.config["client"] and len(config.backend.SimpleStorage.zmq_info) == 2
    assert store.endpoint.token not in f"{config} {config!r} {OmegaConf.to_container(config)}"


def test_closing_in_a_process_that_attached_only_detaches(store):
    tq.kv_put("k", "p", tag={})
    tq.close()
    with pytest.raises(AssertionError):
        tq.get_client()
    tq.init()
    assert tq.kv_list() == {"p": {"k": {}}}


def test_the_metrics_endpoint_is_a_host_and_port_only_when_enabled(store, start_store):
    assert tq.get_metrics_endpoint() is None
    start_store({"metrics": {"enabled": True}})
    host, port = tq.get_metrics_endpoint().split(":")
    assert host == "127.0.0.1" and int(port) > 0


def test_the_row_limit_counts_only_rows_that_hold_a_field(start_store):
    client = start_store(total_storage_size=2).client
    tq.kv_batch_put(list("abcd"), "p", tags=[{}] * 4)
    for fields in numbered(0, 2), numbered(2, 2), {"new": torch.ones(2)}:
        tq.kv_batch_put(["a", "b"], "p", fields, timeout=0)
    with pytest.raises(tq.CapacityError):
        tq.kv_put("c", "p", {"n": 1}, timeout=0.05)
    with pytest.raises(tq.CapacityError):
        client.put(numbered(0, 3), partition_id="p", timeout=3600)


@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_a_store_serves_on_ipv6(start_store, transport):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    client = start_store({"client": {"transport": transport}, "metrics": {"enabled": True}}, [("::1", [])]).client
    assert intact(client.get_data(client.put(numbered(0, 3, width=1 << 20), partition_id="p"))) == [0, 1, 2]
    assert tq.get_metrics_endpoint().startswith("[::1]:")
