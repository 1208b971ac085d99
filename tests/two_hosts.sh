#!/usr/bin/env bash
# Run a job on two network namespaces as two machines, each with a disk of its own at FOLDER/local.
#   two_hosts.sh pdsh|no_ssh FOLDER [key=value ...]
# Call it inside `unshare --net --mount --pid`: it mounts over /run, and the pdsh launcher kills processes by name.
set -euo pipefail
[ $$ = 1 ] || { echo "not inside its own namespaces" >&2; exit 1; }
launcher=$1 folder=$2 launch=$(dirname "$0")/../launch
shift 2
mount -t tmpfs none /run
mkdir -p /run/sshd "$folder/local"
addresses=(10.77.0.1 10.77.0.2)
printf '%s slots=1\n' "${addresses[@]}" > "$folder/hostfile"
ip netns add host0
ip netns add host1
ip link add wire netns host0 type veth peer name wire netns host1
for n in 0 1; do
  ip -n host$n address add "${addresses[n]}/24" dev wire
  ip -n host$n link set wire up
  ip -n host$n link set lo up
done
on() { ip netns exec "host$1" bash -c 'mount -t tmpfs none "$0" && exec "$@"' "$folder/local" "${@:2}"; }
export GLOO_SOCKET_IFNAME=wire

if [ "$launcher" = no_ssh ]; then
  on 1 "$launch/no_ssh.sh" "$folder/hostfile" 1 "$@" &
  on 0 "$launch/no_ssh.sh" "$folder/hostfile" 0 "$@"
  wait $!
else
  ssh-keygen -q -t ed25519 -N '' -f "$folder/key"
  for n in 0 1; do
    on $n /usr/sbin/sshd -f /dev/null -h "$folder/key" -o "AuthorizedKeysFile=$folder/key.pub" -o StrictModes=no \
      -o PidFile=none -o PasswordAuthentication=no -o UsePAM=yes
  done
  env | grep -E '^(GLOO_SOCKET_IFNAME|OMP_NUM_THREADS|HF_HUB_OFFLINE|DS_ACCELERATOR)=' > "$folder/environment"
  export DS_ENV_FILE=$folder/environment
  export PDSH_SSH_ARGS_APPEND="-i $folder/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
  on 0 "$launch/pdsh.sh" "$folder/hostfile" "$@"
fi
