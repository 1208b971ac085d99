#!/usr/bin/env bash
# Install, train a small model on the example data, export it, and show its answers before and after.
set -euo pipefail
source "$(dirname "$0")/../tools/setup_env.sh"
largepref train launch/recipes/example.yaml
python tools/before_after.py runs/example "What is a volcano?" "How does a bicycle work?" "Why do stars twinkle?"
