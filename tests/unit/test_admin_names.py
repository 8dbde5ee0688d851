"""The names of `transfer_queue.admin`, and those of its functions that need no deployment."""

import re
from pathlib import Path

import numpy as np
import pytest

from transfer_queue import admin
from transfer_queue.errors import Unreachable

MANUAL = Path(__file__).parents[2] / "docs" / "admin.md"


def test_every_name_imports_and_is_in_the_manual():
    assert all(getattr(admin, name) for name in admin.__all__)
    documented = set(re.findall(r"`(\w+)", MANUAL.read_text()))
    assert set(admin.__all__) <= documented


def test_a_column_gives_back_the_cells_that_it_was_built_from():
    values = np.arange(5, dtype=np.int16)
    tensors = admin.tensor_column(values.view(np.uint8).data, "int16", np.array([[2], [3]]), nested_axis=0)
    mixed = admin.Column.concat([tensors, admin.Column.absent(1), admin.Column.objects(["a"])])
    tensor_type = admin.CellType("int16", rank=1, nested_axis=0)

    assert admin.cell_types(mixed) == {tensor_type, admin.CellType()}
    assert [(cell.type, cell.shape, bytes(cell.data)) for cell in admin.raw_cells(mixed)] == [
        (tensor_type, (2,), values[:2].tobytes()),
        (tensor_type, (3,), values[2:].tobytes()),
        (admin.CellType(), (), b"\xa1a"),
    ]


@pytest.mark.parametrize("shapes", [[[3]], [[-2, -2]], [[1 << 62, 4], [1, 4]]])
def test_shapes_must_match_the_bytes(shapes):
    with pytest.raises(ValueError, match="don't match"):
        admin.tensor_column(memoryview(bytes(4)), "uint8", np.array(shapes))


def test_pairs_come_before_a_file_and_a_name_before_both(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("name: file\nmetrics: {enabled: true, port: 1}")
    settings = admin.read_settings(file, ["metrics.port=2", "name=pair"], name="given")
    assert (settings["name"], settings["metrics"]["enabled"], settings["metrics"]["port"]) == ("given", True, 2)


def test_a_missing_deployment_has_an_error_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))  # so that no Ray on this machine is searched
    assert admin.recorded_deployment("absent") is None
    with pytest.raises(Unreachable, match="no deployment named 'absent'") as raised:
        admin.find_deployment("absent")
    assert raised.type is admin.NoDeployment
