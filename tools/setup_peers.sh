#!/usr/bin/env bash
# Install Liger's kernels for TRL, and ms-swift into .venv-swift, as it needs older releases of TRL and datasets.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup_env.sh"
uv pip install --quiet --constraint constraints.txt liger-kernel
uv venv --quiet --allow-existing --python .venv/bin/python .venv-swift
uv pip install --quiet --python .venv-swift/bin/python ms-swift==4.6.0 liger-kernel "$(grep ^torch== constraints.txt)"
