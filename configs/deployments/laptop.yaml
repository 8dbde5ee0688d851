# One machine that has other work to do.
#   tqctl up --config configs/deployments/laptop.yaml
# Settings that a file leaves out keep their defaults: `tqctl inspect config --defaults`.

backend:
  SimpleStorage:
    num_data_storage_units: 1
    memory_per_host: 2GiB  # a limit: memory is taken only as rows arrive
    keep_warm: 30          # give freed memory back after this many seconds
