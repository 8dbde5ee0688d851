# A long run on several hosts, which loses no row when a unit or a host dies.
#   tqctl up --config configs/deployments/cluster.yaml --address HEAD:6379

metrics:
  enabled: true
  port: 9464  # on the controller's host, which is where `up` runs; see configs/monitoring

backend:
  SimpleStorage:
    num_data_storage_units: 8  # spread evenly over the Ray nodes
    replicas: 2                # on different hosts; halves what the store holds
    # To keep units off the GPU nodes, start the others with `ray start --resources '{"storage": 1}'` and set:
    # required_node_resource: storage

client:
  timeout: 300  # seconds without progress; longer than the slowest stage takes to make a batch
