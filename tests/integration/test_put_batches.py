"""Loading batches in which only some rows have keys, as an export of such a partition does."""

import numpy as np

from transfer_queue import Batch, Column


def rows_of(store, partition):
    (batch,) = store.admin.read(partition).batches
    return list(zip(batch.keys, batch.columns["x"].flat().tolist()))


def test_rows_with_and_without_keys_are_put_together_in_order(store):
    def batch(keys, first):
        return Batch(len(keys), {"x": Column.dense(np.arange(first, first + len(keys)))}, keys)

    store.admin.put_batches([batch([None, "a", None], 0), batch([None], 3), batch(["b"], 4)], "p")
    assert rows_of(store, "p") == [(None, 0), ("a", 1), (None, 2), (None, 3), ("b", 4)]

    store.admin.put_batches([batch([None, "b", "c"], 5)], "p")
    assert rows_of(store, "p")[4:] == [("b", 6), (None, 5), ("c", 7)]

    store.admin.put_batches([batch([None, None], 0)], "keyless")
    assert rows_of(store, "keyless") == [(None, 0), (None, 1)]
