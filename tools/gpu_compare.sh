#!/usr/bin/env bash
# Install largepref and its peers, and time them on this GPU. Arguments go to gpu_compare.py.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/tools/setup_peers.sh"
exec "$root/.venv/bin/python" "$root/tools/gpu_compare.py" --swift-python "$root/.venv-swift/bin/python" "$@"
