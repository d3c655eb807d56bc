#!/usr/bin/env bash
# Runs every kernel template under compute-sanitizer's four tools. It needs a GPU, and the tests'
# programs in build/bin or in the folder given.
set -euo pipefail
programs=${1:-$(dirname "$0")/../build/bin}
export LATHE_TEST_DEVICE=gpu

for tool in memcheck racecheck initcheck synccheck; do
  echo "== $tool"
  compute-sanitizer --tool "$tool" --error-exitcode 1 "$programs/serving_tests" '[every]'
  compute-sanitizer --tool "$tool" --error-exitcode 1 "$programs/device_tests" 'beam: requests join*'
done
