#!/usr/bin/env bash
# Runs a command on a Slurm allocation, with Ray on every node and the store up. docs/containers.md explains it.
#   sbatch --nodes 4 configs/slurm/train.sbatch python train.py
# Submit it from an environment that has Ray and this package, at a path that every node sees.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
set -euo pipefail
fail() { echo "$1" >&2; exit 1; }
(($#)) || fail "usage: sbatch train.sbatch COMMAND..."

# Slurm runs this script on the allocation's first node, which becomes Ray's head.
head_name=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
head_ip=$(python -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$head_name")
export RAY_ADDRESS=$head_ip:6379

# Other users can reach these nodes, so Ray demands a token. srun passes it to the other nodes.
export RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

# Jobs share the home folder, where their records would overwrite each other.
export TQCTL_HOME=${TMPDIR:-/tmp}/tqctl-$SLURM_JOB_ID

# Slurm ends these steps with the job, and the store with them. One node's death must not end the others.
# With --overlap, your command can run steps of its own beside them.
on_nodes=(srun --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none --ntasks-per-node=1)
"${on_nodes[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
  ray start --block --head --node-ip-address="$head_ip" --port=6379 &
timeout 300 bash -c 'until ray health-check >/dev/null 2>&1; do sleep 1; done' || fail "Ray's head did not start"
workers=$((SLURM_JOB_NUM_NODES - 1))
if ((workers > 0)); then
  "${on_nodes[@]}" --nodes="$workers" --ntasks="$workers" --exclude="$SLURMD_NODENAME" \
    ray start --block --address="$RAY_ADDRESS" &
fi

timeout 300 python - <<'PYTHON' || fail "not every node has joined Ray"
import os, time, ray
ray.init(logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON

tqctl up ports=20000-20019  # Add your settings here, such as listen_on=ib0 or --config FILE.
# Slurm would only kill the servers, which leaves their journal and logs on the nodes' disks.
trap 'tqctl down --yes || true; rm -rf "$TQCTL_HOME"' EXIT
"$@"
