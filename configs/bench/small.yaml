# About 11 MiB, where the fixed cost of a call still shows.
batch_size: 256
seq_length: 2048
fields: 10
step_tokens: 2048
warm_ups: 10
repeats: 15
