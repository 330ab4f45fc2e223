#!/usr/bin/env bash
# usage: sbatch deploy/slurm.sh werewolf-gpu [arguments of `tiltyard train` ...]
# Submit it with Tiltyard's environment active, from a directory that all nodes mount. A job that is
# requeued then finds its run directory, and resumes.
#SBATCH --job-name=tiltyard
#SBATCH --nodes=5
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@600
set -euo pipefail

# Slurm starts this script on the first node, which becomes the head.
address=$(hostname --ip-address | cut --delimiter=' ' --fields=1)
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

srun --overlap --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
  ray start --block --head --node-ip-address="$address" --port=6379 --include-dashboard=false &
export RAY_ADDRESS=$address:6379
timeout 300 bash -c 'until ray status &>/dev/null; do sleep 2; done'

if ((others = SLURM_JOB_NUM_NODES - 1)); then
  srun --overlap --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
    ray start --block --address="$RAY_ADDRESS" &
fi
# The plan is made from the nodes that have joined.
timeout 600 python - <<'END'
import os, time, ray
ray.init()
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(2)
END

# With exec, the signal that comes ten minutes before the time limit makes the run checkpoint.
# Slurm ends the nodes when this ends.
exec tiltyard train "$@"
