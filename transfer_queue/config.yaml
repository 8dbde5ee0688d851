# The defaults of every setting. `tq.init(conf)` and `tqctl up` merge theirs over these.

name: default                 # several deployments can share a Ray cluster; TQCTL_NAME also sets this

metrics:
  enabled: false              # serve Prometheus metrics from the controller's host
  port: 0                     # 0 lets the system choose

controller:
  # A built-in's name, a dotted path, a class, an instance, or {name: GRPOGroupNSampler, n_samples_per_prompt: 8}.
  sampler: SequentialSampler
  samplers: {}                # a sampler for each task named here
  polling_mode: false         # get_meta returns an empty BatchMeta instead of waiting
  unit_lost_after: 300        # seconds before a silent unit's rows count as lost; a dead one's do within seconds
  max_memory: null            # bytes, or such as 8GiB, for keys, tags, shapes and tasks; by default 20% of its host's memory
  state_dir: null             # for the journal and the logs, on each host; by default the temporary folder

backend:
  storage_backend: SimpleStorage
  SimpleStorage:
    num_data_storage_units: 2
    total_storage_size: null      # a limit on rows that hold a field
    required_node_resource: null  # put units only on Ray nodes that have this resource
    memory_per_host: null         # bytes, or such as 64GiB, shared by a host's units; by default 40% of its memory
    high_water: 0.75              # new rows stop at this share of it; the rest is for added fields and for moves
    keep_warm: 600                # seconds before freed memory goes back to the system
    replicas: 1                   # copies of each extent, on different hosts where there are any
    ssd_offload:
      enabled: false              # when memory is full, spill the oldest extents to disk
      path: null                  # by default the temporary folder
      threshold_bytes: 1048576    # smaller extents spill last

client:
  layout: jagged              # jagged, auto or padded
  padding_value: 0            # a number, or a number by field, such as {input_ids: 151643}; other fields then get 0
  ragged_axis:                # by field: the ragged axis of a row, for when the rows read don't show it
    position_ids: -1
  timeout: 60                 # seconds without progress
  max_attempts: 5             # how often a leased row is tried before it is set aside
  transport: auto             # auto uses shared memory on the same host and plain sockets for small calls; or zmq
  placement: local_first      # or spread
