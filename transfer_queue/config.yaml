# The defaults of every setting. `tq.init(conf)` and `tqctl up` merge theirs over these.
# `python -m transfer_queue.config.defaults_file` writes this file from transfer_queue/config/settings.py.

# Deployments with different names can share a Ray cluster. TQCTL_NAME also sets this.
name: default

# The ports that the servers may listen on, such as 20000-20099. By default, any.
ports: null

# Which of its host's addresses each server listens on: an interface, such as ib0, or a network, such as 10.1.0.0/16. By
# default it is the address that Ray uses.
listen_on: null

metrics:
  # Whether to serve Prometheus metrics from the controller's host.
  enabled: false
  # The port that serves them. With 0, the system chooses one.
  port: 0

controller:
  # The sampler that chooses a task's rows: a built-in's name, a dotted path, a class, an instance, or a name with
  # arguments, such as {name: GRPOGroupNSampler, n_samples_per_prompt: 8}.
  sampler: SequentialSampler
  # A sampler for each task that is named here, in place of the one above.
  samplers: {}
  # Whether get_meta returns an empty BatchMeta instead of waiting for rows.
  polling_mode: false
  # Seconds before the rows of a unit that is silent, or does not restart, count as lost, if they have no other copy.
  unit_lost_after: 300
  # The controller's memory for keys, tags, shapes and tasks, in bytes or such as 8GiB. By default it is 20% of its
  # host's memory.
  max_memory: null
  # Whether a unit on another host keeps a copy of the journal, to take over from a lost host.
  standby: true
  # Where each host keeps the journal and the logs. By default it is the temporary folder.
  state_dir: null

backend:
  # The only backend is SimpleStorage.
  storage_backend: SimpleStorage
  SimpleStorage:
    # How many units there are. auto keeps at least two, and one on each node that has a client.
    num_data_storage_units: auto
    # With auto, the seconds after its node's last client has gone before a unit drains.
    unit_idle_after: 30
    # A limit on the number of rows that hold a field. By default there is none.
    total_storage_size: null
    # If this is set, units go only on the Ray nodes that have this resource.
    required_node_resource: null
    # The memory that a host's units share, in bytes or such as 64GiB. By default it is 40% of the host's memory.
    memory_per_host: null
    # New rows stop at this share of it. The rest is for added fields and for moves.
    high_water: 0.75
    # Seconds before freed memory goes back to the system.
    keep_warm: 600
    # How many copies each extent has. They go on different hosts where there are several. auto keeps two where the
    # units span two hosts or more, and else one.
    replicas: auto
    # How units copy to each other: tcp, or nixl for RDMA, which needs the extra tqctl[rdma].
    unit_transport: tcp
    ssd_offload:
      # Whether a unit whose memory has reached high_water spills its oldest extents to disk.
      enabled: false
      # Where it spills them. By default it is the temporary folder.
      path: null
      # Extents that are smaller than this spill last.
      threshold_bytes: 1048576

client:
  # How a read returns a field of tensors: jagged, auto or padded.
  layout: jagged
  # What the padded layout fills with: a number, or a number for each field, such as {input_ids: 151643}. Fields that
  # are not named then get 0.
  padding_value: 0
  # The ragged axis of a row of each field named here, for when the rows read don't show it.
  ragged_axis:
    position_ids: -1
  # Seconds without progress before a call gives up.
  timeout: 60
  # How often a leased row is tried before it is set aside.
  max_attempts: 5
  # auto or zmq. auto uses shared memory on the same host, and plain sockets for small calls.
  transport: auto
  # Which units a put writes to: local_first or spread.
  placement: local_first
