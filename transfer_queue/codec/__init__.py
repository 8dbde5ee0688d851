"""Batches to bytes and back. `columns` and `objects` need no torch."""
