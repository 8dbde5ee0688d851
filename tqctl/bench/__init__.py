"""`tqctl bench` times the same trip through Ray and through the store.

The command makes a plan (`plan.py`) for a workload (`workload.py`). `measure.py` runs it on a Ray cluster
(`cluster.py`). There each mode (`ray_modes.py`, `store_modes.py`) is a transfer (`transfer.py`), which tells some
actors (`actor.py`) to move a batch (`batches.py`) or a step's rollouts (`rollouts.py`). The store's modes have a
deployment (`deployment.py`), and find out how the bytes travelled in it (`routes.py`).

The report (`results.py`, `notes.py`, `machine.py`) is put into words (`wording.py`) for a terminal (`view.py`) or a
page (`markdown.py`), drawn (`chart.py`), and compared with a saved one (`baseline.py`). Only the actors import torch.
"""
