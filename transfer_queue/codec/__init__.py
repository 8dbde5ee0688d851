"""Turns a user's batch into columns of bytes for a put, and columns back into a TensorDict after a get.

`Batch`, `Column`, `pickles` and `streams` load without torch, so `tqctl` can read and write rows without it. They
import `tensors` only once they meet a tensor.
"""
