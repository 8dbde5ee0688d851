"""Makes the controller treat work on a few rows as it treats work on millions."""

from transfer_queue.controller.state import partition, slices


def use_tiny_slices(monkeypatch):
    monkeypatch.setattr(slices, "ROWS", 2)
    monkeypatch.setattr(slices, "ARRAY_ROWS", 4)
    monkeypatch.setattr(slices, "ROWS_AT_ONCE", 2)
    monkeypatch.setattr(partition, "_LEAST_GAPS_TO_COMPACT", 2)
