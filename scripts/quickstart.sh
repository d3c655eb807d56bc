#!/usr/bin/env bash
# Installs what is missing, builds, warms the cache and, where there is a GPU, runs the C example.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
cmake -S . -B build
cmake --build build --parallel "$(nproc)" --target lathe_cli example_rms_norm
build/bin/lathe doctor

if build/bin/lathe doctor --json | grep '"can_run": true' >/dev/null; then
  build/bin/lathe warmup config/example.json
  build/bin/example_rms_norm
else
  build/bin/lathe warmup config/example.json --target sm_90
  echo "There is no GPU here: the cache is baked for sm_90, and the example was skipped."
fi
