# About 0.6 MiB: shows that a mode works, and says little about its speed.
batch_size: 64    # rows
seq_length: 1024  # float32 values in a row of each tensor field
fields: 4         # alternately tensors and 1 KiB strings
step_tokens: 2048 # tokens in the longest rollout of `--workload step`
warm_ups: 1
repeats: 2
