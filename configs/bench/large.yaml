# About 1.3 GiB: a long-context training step.
batch_size: 4096
seq_length: 16384
fields: 10
step_tokens: 8192
warm_ups: 6
repeats: 5
