# More rows than fit in memory: the oldest extents move to disk, and are read from there.
#   tqctl up --config configs/deployments/spill.yaml

backend:
  SimpleStorage:
    memory_per_host: 1GiB
    ssd_offload:
      enabled: true
      path: /var/tmp  # on each unit's host; choose a local SSD
