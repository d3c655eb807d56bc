#!/usr/bin/env bash
# Runs the host code under AddressSanitizer and UBSan, and its concurrent tests under ThreadSanitizer,
# after scripts/test.sh has set up .venv and build/.
set -euo pipefail
cd "$(dirname "$0")/.."

build() {
  local kind=$1
  shift
  cmake -S . -B "build/$kind" -DLATHE_TESTS=ON -DCMAKE_BUILD_TYPE=None \
    -DLATHE_SANITIZE="$kind" -DLATHE_EMULATOR="$PWD/build/lib/liblathe_emulator.so" >/dev/null
  cmake --build "build/$kind" --parallel "$(nproc)" --target "$@" >/dev/null
}

# The kernels that the tests have compiled spare these runs that time.
export LATHE_CACHE_DIR=$PWD/build/tests/cache LATHE_TEST_DEVICE=emulator

build address host_tests serving_tests lathe_cli
build/address/bin/host_tests '[fuzz],[cache],[api]'
build/address/bin/serving_tests '~[threads]'
LATHE_BUILD_DIR=$PWD/build/address .venv/bin/pytest -q tests/cli/test_{manifests,models,cache}.py

build thread serving_tests
# ThreadSanitizer cannot follow the widest address randomisation of new kernels.
without_randomisation=(setarch --addr-no-randomize)
"${without_randomisation[@]}" true 2>/dev/null || without_randomisation=()
TSAN_OPTIONS=halt_on_error=1 "${without_randomisation[@]}" build/thread/bin/serving_tests '[threads]'
echo "The sanitizers found nothing."
