#!/usr/bin/env bash
# Start a job on every machine of a host file, from one of them. Needs pdsh, and ssh without a password.
#   launch/pdsh.sh HOSTFILE [RECIPE.yaml ...] [key=value ...]
# Variables that the ranks need go in .deepspeed_env, or the file that DS_ENV_FILE names: NAME=value, no blank lines.
set -euo pipefail
hostfile=${1:?usage: pdsh.sh HOSTFILE [RECIPE.yaml ...] [key=value ...]}
shift
[ -f "$hostfile" ] || { echo "no such host file: $hostfile" >&2; exit 2; }  # deepspeed would run on this machine alone

# The launcher joins the arguments into a command for each machine's shell, and quotes only those with a space.
# Encoded, a glob, a list or a $ arrives as it was written.
arguments=$(printf '%s\0' "$@" | base64 -w0)
exec deepspeed --hostfile "$hostfile" --launcher pdsh --no_ssh_check \
  --master_addr "${MASTER_ADDR:-$(awk '!/^ *(#|$)/ {print $1; exit}' "$hostfile")}" --master_port "${MASTER_PORT:-29500}" \
  --module largepref train "--encoded=$arguments"
