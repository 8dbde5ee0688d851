"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import transfer_queue

ROOT = Path(transfer_queue.__file__).parent

# What each package may import, besides itself, `errors` and `collector`.
ALLOWED = {
    "wire": set(),
    "sampler": {"wire"},
    "storage": {"wire"},
    "controller": {"wire", "sampler"},
    "codec": {"wire"},
    "client": {"wire", "sampler", "codec", "metadata", "schema", "config"},
    "dataloader": {"wire", "sampler", "codec", "metadata", "client", "interface"},
    "cluster": {"wire", "storage", "controller", "client", "config"},
}
LIBRARIES = {
    "ray": {"cluster", "utils"},
    "zmq": {"wire", "storage", "controller", "client"},
    "torch": {"codec", "client", "dataloader", "schema", "tags"},
    "tensordict": {"codec", "client", "dataloader", "metadata", "kv"},
    "tqctl": set(),
}


def imports():
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, part, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, part, [*node.module.split("."), alias.name]) for alias in node.names)


def test_packages_import_only_those_below_them():
    for path, part, (top, *rest) in imports():
        if top == "transfer_queue" and rest and part in ALLOWED:
            assert rest[0] in ALLOWED[part] | {part, "errors", "collector"}, f"{path} imports {rest[0]}"


def test_heavy_libraries_stay_in_their_packages():
    for path, part, (top, *_) in imports():
        assert part in LIBRARIES.get(top, {part}), f"{path} imports {top}"


@pytest.mark.parametrize(
    "module", ["storage.server", "controller.server", "client.admin", "client.checkpoint", "cluster.standalone"]
)
def test_servers_and_the_operators_client_load_neither_torch_nor_ray(module):
    code = f"import sys, transfer_queue.{module}; sys.exit(' '.join(sys.modules.keys() & {{'torch', 'ray'}}) or None)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_imports():
    assert all(getattr(transfer_queue, name) for name in transfer_queue.__all__)
