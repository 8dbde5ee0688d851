"""`tqctl bench` times a put and a get of one batch, through Ray and through the store.

The command makes a plan (`plan.py`). `measure.py` runs it on a Ray cluster (`cluster.py`), where each mode
(`modes.py`) tells some actors (`actor.py`) to move a batch (`batches.py`). The report (`results.py`) can be shown
(`view.py`), drawn (`chart.py`) and compared with a saved one (`baseline.py`). Only the actors import torch.
"""
