#!/usr/bin/env bash
# Runs every kernel template under compute-sanitizer's four tools. It needs a GPU, and the tests'
# programs in build/bin or in the folder given.
set -euo pipefail
programs=${1:-$(dirname "$0")/../build/bin}
export LATHE_TEST_DEVICE=gpu

for tool in memcheck racecheck initcheck synccheck; do
  echo "== $tool"
  sanitize=(compute-sanitizer --tool "$tool" --error-exitcode 1)
  # By default its table of mbarriers overflows on clusters, and it crashes.
  [ "$tool" != synccheck ] || sanitize+=(--num-cuda-barriers 4096)
  "${sanitize[@]}" "$programs/serving_tests" '[every]'
  # It replays each op many times, which takes racecheck too long.
  [ "$tool" = racecheck ] || "${sanitize[@]}" "$programs/serving_tests" '[producer]'
  "${sanitize[@]}" "$programs/device_tests" 'beam: requests join*'
done
