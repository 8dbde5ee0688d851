# About 1.3 GiB: a long-context training step.
batch_size: 4096
seq_length: 16384
fields: 10
units: 8
warm_ups: 6
repeats: 5
