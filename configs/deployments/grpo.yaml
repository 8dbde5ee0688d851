# GRPO: the trainer gets whole groups of responses to a prompt, while other tasks get rows as they come.
#   tqctl up --config configs/deployments/grpo.yaml

controller:
  sampler: SequentialSampler  # for every task that is not named below
  samplers:
    train:
      name: GRPOGroupNSampler
      n_samples_per_prompt: 8  # the trainer's batch size must be a multiple of this

client:
  max_attempts: 3  # a row that fails this often under `consume` is set aside
