#!/usr/bin/env bash
# Start this machine's part of a job. Run it on every machine, each with its own place in the host file, from 0.
#   launch/no_ssh.sh HOSTFILE NODE_RANK [RECIPE.yaml ...] [key=value ...]
set -euo pipefail
usage='usage: no_ssh.sh HOSTFILE NODE_RANK [RECIPE.yaml ...] [key=value ...]'
hostfile=${1:?$usage} node_rank=${2:?$usage}
shift 2
[ -f "$hostfile" ] || { echo "no such host file: $hostfile" >&2; exit 2; }  # deepspeed would run on this machine alone

exec deepspeed --hostfile "$hostfile" --no_ssh --node_rank "$node_rank" \
  --master_addr "${MASTER_ADDR:-$(awk '!/^ *(#|$)/ {print $1; exit}' "$hostfile")}" --master_port "${MASTER_PORT:-29500}" \
  --module largepref train "$@"
