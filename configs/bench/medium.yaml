# About 165 MiB: the default.
batch_size: 1024
seq_length: 8192
fields: 10
step_tokens: 4096
warm_ups: 6  # Ray needs this many before it reuses its object store's pages
repeats: 7
