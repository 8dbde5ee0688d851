"""The ranges in pyproject.toml fit beside the programs that use us."""

import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIREMENTS = [Requirement(line) for line in PROJECT["dependencies"] + EXTRAS["plot"] + EXTRAS["example"]]
RANGES = {requirement.name: requirement.specifier for requirement in REQUIREMENTS}


@pytest.mark.parametrize(
    ("client", "name", "version"),
    [
        ("verl", "tensordict", "0.10.0"),
        ("verl", "ray", "2.41.0"),
        ("verl's huggingface_hub", "typer", "0.20.0"),
        ("verl's huggingface_hub", "typer", "0.25.1"),
        ("ROLL", "numpy", "1.26.0"),
        ("ROLL", "numpy", "1.26.4"),
        ("ROLL on AMD", "typer", "0.24.1"),
        ("ROLL on AMD", "safetensors", "0.7.0"),
        ("NeMo-RL", "typer", "0.27.0"),
    ],
)
def test_our_ranges_admit_what_clients_pin(client, name, version):
    assert version in RANGES[name], f"installing us would change the {name} of {client}"


@pytest.mark.parametrize("version", ["3.10.0", "3.11.0", "3.12.0", "3.13.0"])
def test_our_range_admits_the_pythons_of_clients(version):
    assert version in SpecifierSet(PROJECT["requires-python"])


def test_every_dependency_has_a_lower_bound_to_be_tested_at_and_no_upper_bound():
    for requirement in REQUIREMENTS:
        assert [bound.operator for bound in requirement.specifier] == [">="], requirement
