"""The examples in configs/."""

import re
import urllib.request
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from support.shell import result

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
