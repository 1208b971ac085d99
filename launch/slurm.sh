#!/usr/bin/env bash
# Submit from the project's folder, with its environment active:
#   sbatch --nodes 4 --time 24:00:00 launch/slurm.sh runs/mine [RECIPE.yaml ...] [key=value ...]
# A job that is requeued, or submitted again, resumes.
#SBATCH --job-name=largepref
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:USR1@900
set -euo pipefail
output=${1:?usage: sbatch launch/slurm.sh OUTPUT [RECIPE.yaml ...] [key=value ...]}
shift
mkdir -p "$output"
hostfile=$output/hostfile.$SLURM_JOB_ID
scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/ slots=$SLURM_GPUS_ON_NODE/" > "$hostfile"

# Fifteen minutes before the time limit, ask for a checkpoint. The launcher would give a signalled rank only 30 seconds.
trap 'touch "$output/STOP"' USR1
srun bash -c 'exec launch/no_ssh.sh "$0" "$SLURM_NODEID" "$@"' "$hostfile" "$@" "output=$output" &
wait $! || wait $!  # the signal ends the first wait
