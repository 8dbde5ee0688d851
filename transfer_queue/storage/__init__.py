"""This package is empty, and must stay so. The storage units are in `transfer_queue.unit`.

NeMo-RL looks for `transfer_queue.storage.simple_storage`, and must find nothing. Without this package,
`importlib.util.find_spec` would raise for that name instead of returning None.
"""
