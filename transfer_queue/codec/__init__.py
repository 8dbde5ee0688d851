"""Turns a user's batch into columns of bytes for a put, and columns back into a TensorDict after a get.

Start with `column`, which is the form that the client writes and reads. `encode` makes columns, and `decode` turns them
back.

`arrays`, `batch`, `column`, `pickles` and `streams` load without torch, so `tqctl` can read and write rows without it.
"""
