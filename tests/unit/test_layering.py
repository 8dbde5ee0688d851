"""Imports point one way, and the command line uses only the library's public names."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import transfer_queue

ROOT = Path(transfer_queue.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("transfer_queue", "tqctl")
    for path in (ROOT / package).rglob("*.py")
}

# Every part of the library, and the parts that it may import besides itself and `errors`.
BASE = {"protocol", "runtime"}
ALLOWED = {
    "errors": set(),
    "version": set(),
    "runtime": set(),
    "protocol": set(),
    "checks": {"protocol"},
    "net": BASE,
    "codec": BASE,
    "metadata": {"protocol", "codec"},
    "sampler": {"protocol", "checks"},
    "config": {"protocol", "sampler"},
    "unit": BASE | {"net"},
    "controller": BASE | {"net", "sampler", "config", "version"},
    "client": BASE | {"checks", "net", "codec", "metadata", "config"},
    "cluster": BASE | {"net", "config", "unit", "controller", "client"},
    "admin": BASE | {"config", "codec", "client", "cluster"},
    "interface": BASE | {"config", "client", "cluster"},
    "kv": BASE | {"checks", "codec", "metadata", "client", "interface"},
    "dataloader": BASE | {"checks", "codec", "metadata", "client", "interface"},
    "utils": {"cluster"},
}
LIBRARIES = {
    "ray": {"cluster", "utils"},
    "zmq": {"net", "unit"},
    "torch": {"codec", "client", "dataloader", "metadata"},
    "tensordict": {"codec", "client", "dataloader", "metadata", "kv"},
    "tqctl": set(),
}
PUBLIC = ("transfer_queue", "transfer_queue.admin", "transfer_queue.errors")


def imports_of(module):
    """Wherever in the file they stand: also inside functions, and those made only for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def part_of(module):
    package, _, inside = module.partition(".")
    return inside.partition(".")[0] if package == "transfer_queue" else None


def test_the_table_names_every_part():
    assert set(filter(None, map(part_of, MODULES))) == ALLOWED.keys()


def test_parts_import_only_those_below_them():
    wrong = [
        f"{module} imports {imported}"
        for module in MODULES
        if (part := part_of(module))
        for imported in imports_of(module)
        if part_of(imported) not in ALLOWED.get(part, set()) | {part, "errors", None}
    ]
    assert not wrong


def test_no_imports_form_a_circle():
    # The package's own `__init__` lists every public name, and imports each only when it is first used.
    graph = {module: set(imports_of(module)) & MODULES.keys() for module in MODULES if module != "transfer_queue"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_command_line_uses_only_public_names():
    wrong = [
        f"{module} imports {imported}"
        for module in MODULES
        if module.startswith("tqctl")
        for imported in imports_of(module)
        if imported.startswith("transfer_queue") and imported not in PUBLIC
    ]
    assert not wrong


def test_heavy_libraries_stay_in_their_parts():
    wrong = [
        f"{module} imports {imported}"
        for module in MODULES
        if (part := part_of(module))
        for imported in imports_of(module)
        if part not in LIBRARIES.get(imported.partition(".")[0], {part})
    ]
    assert not wrong


@pytest.mark.parametrize(
    "module", ["unit.server", "controller.server", "client.admin", "client.checkpoint", "cluster.standalone"]
)
def test_servers_and_the_operators_client_load_neither_torch_nor_ray(module):
    code = f"import sys, transfer_queue.{module}; sys.exit(' '.join(sys.modules.keys() & {{'torch', 'ray'}}) or None)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_imports():
    assert all(getattr(transfer_queue, name) for name in transfer_queue.__all__)
