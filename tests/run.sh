#!/usr/bin/env bash
# Install, and run the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/../tools/setup_env.sh"
pytest -q -n 2 "$@"
