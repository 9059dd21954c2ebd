#!/bin/bash
# One worker on each node. The arguments go to `keras-convnets train`:
#   sbatch training/cluster/slurm.sbatch DATA -o RUN --recipe googlenet-paper --set batch_size=256
# DATA and RUN must be on a file system that all nodes share. A requeued job resumes.
#SBATCH --job-name=keras-convnets
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=48:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail

WORKERS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/.*/\"&:${PORT:-12345}\"/" | paste -sd,)
export WORKERS

srun --kill-on-bad-exit bash -c '
  export TF_CONFIG="{\"cluster\": {\"worker\": [$WORKERS]}, \"task\": {\"type\": \"worker\", \"index\": $SLURM_PROCID}}"
  exec keras-convnets train "$@"' worker "$@"
