"""The examples in configs/."""

import re
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf
from support.shell import result

from transfer_queue.config import checked, resolve

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize("example", sorted(CONFIGS.glob("deployments/*.yaml")), ids=lambda path: path.stem)
@pytest.mark.filterwarnings("error:unknown setting")
def test_an_example_starts_a_store_that_takes_rows(start_store, example):
    settings = OmegaConf.merge(OmegaConf.load(example), {"metrics": {"port": 0}})
    start_store(OmegaConf.to_container(settings))
    assert result("put", "p", "--synthetic", 16)["rows"] == 16


@pytest.mark.parametrize("file", ["grafana.json", "alerts.yml"])
def test_the_dashboard_and_the_alerts_use_only_metrics_that_are_served(start_store, file):
    store = start_store({"metrics": {"enabled": True}})
    result("put", "p", "--synthetic", 8)
    result("get", "p", "--task", "train", "--limit", 1)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{store.admin.status().controller.metrics_endpoint}/metrics") as response:
        served = set(re.findall(r"^tq_\w+", response.read().decode(), re.MULTILINE))
    used = set(re.findall(r"\btq_\w+", (CONFIGS / "monitoring" / file).read_text()))
    assert used and used <= served


@pytest.mark.filterwarnings("error:unknown setting")
def test_the_kuberay_example_has_valid_settings_and_mounts_the_folders_that_they_need():
    config_map, cluster = yaml.safe_load_all((CONFIGS / "kuberay" / "raycluster.yaml").read_text())
    settings = checked(resolve(yaml.safe_load(config_map["data"]["store.yaml"])))
    assert settings.metrics.port in settings.port_range()
    for group in cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        mounted = {mount["mountPath"]: mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
        assert mounted[settings.controller.state_dir] in [volume["name"] for volume in pod["volumes"]]


@pytest.mark.filterwarnings("error:unknown setting")
def test_the_slurm_example_has_valid_settings_and_asks_for_a_command():
    script = CONFIGS / "slurm" / "train.sbatch"
    (settings,) = re.findall(r"^tqctl up ([^#\n]*)", script.read_text(), re.MULTILINE)
    resolve(OmegaConf.from_dotlist(settings.split()))
    subprocess.run(["bash", "-n", script], check=True)
    done = subprocess.run(["bash", script], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("usage: ")
