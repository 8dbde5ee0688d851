# A long run on several hosts, with metrics. As by default, each node that has a client gets a unit, and each row has
# a copy on two hosts.
#   tqctl up --config configs/deployments/cluster.yaml --address HEAD:6379

metrics:
  enabled: true
  port: 9464  # on the controller's host, which at first is where `up` runs; see configs/monitoring

# To keep units off the GPU nodes, start the others with `ray start --resources '{"storage": 1}'` and set:
# backend:
#   SimpleStorage:
#     required_node_resource: storage

client:
  timeout: 300  # seconds without progress; longer than the slowest stage takes to make a batch
