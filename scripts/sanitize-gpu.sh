#!/usr/bin/env bash
# Runs every kernel template under compute-sanitizer's four tools, side by side. It needs a GPU, and
# the tests' programs in build/bin or in the folder given.
set -euo pipefail
programs=${1:-$(dirname "$0")/../build/bin}
export LATHE_TEST_DEVICE=gpu
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

run_under() {
  local sanitize=(compute-sanitizer --tool "$1" --error-exitcode 1)
  # By default its table of mbarriers overflows on clusters, and it crashes.
  [ "$1" != synccheck ] || sanitize+=(--num-cuda-barriers 256)
  "${sanitize[@]}" "$programs/serving_tests" '[every]'
  "${sanitize[@]}" "$programs/device_tests" 'beam: requests join*'
}

declare -A process
for tool in memcheck racecheck initcheck synccheck; do
  run_under "$tool" >"$logs/$tool" 2>&1 &
  process[$tool]=$!
done

failed=()
for tool in "${!process[@]}"; do
  wait "${process[$tool]}" || failed+=("$tool")
  echo "== $tool"
  cat "$logs/$tool"
done
if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
