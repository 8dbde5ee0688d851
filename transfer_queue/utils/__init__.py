"""What exists only because other programs import it. Nothing in the store itself uses this package.

- `utils.get_placement_group`: programs that wire their own actors. UniRL imports it from the top level.
- `logging_utils.get_logger`: programs written for TransferQueue that log through it.

NeMo-RL needs three things elsewhere: `metadata._nrl_scalar_schema_patched`, the packaged `config.yaml`, and that
`controller.TransferQueueController` and `storage.simple_storage` don't exist.
tests/integration/test_frameworks.py holds them all.
"""
