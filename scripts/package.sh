#!/usr/bin/env bash
# Builds an sdist, and from it a manylinux_2_28 wheel, into dist/. Then it tries the wheel outside
# the checkout. $CXX must link against glibc 2.28 or older, as that of a manylinux image does.
# Without $CXX, micromamba fetches such a compiler from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [ -z "${CXX:-}" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "Install micromamba, or set CXX to a C++20 compiler for glibc 2.28." >&2
    exit 2
  fi
  platform=linux-$(uname -m | sed s/x86_//)
  micromamba create -y -q -p "$scratch/compiler" --override-channels -c conda-forge \
    "gxx_$platform=13" "sysroot_$platform=2.28"
  export CC=$scratch/compiler/bin/$(uname -m)-conda-linux-gnu-cc
  export CXX=$scratch/compiler/bin/$(uname -m)-conda-linux-gnu-c++
fi

python3 -m venv "$scratch/tools"
export PATH=$scratch/tools/bin:$PATH
pip install -q build auditwheel patchelf wheel
# Systems with that glibc have no libstdc++ for C++20. lathe's copy stays hidden from the process.
LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
  python -m build -Ccmake.define.CMAKE_IGNORE_PATH=/usr/include --outdir "$scratch/built"
# A compiler may add its own folder to the search path, where anyone could later put a library.
wheel unpack --dest "$scratch/unpacked" "$scratch"/built/*.whl
# shellcheck disable=SC2016
find "$scratch/unpacked" -name '*.so' -exec patchelf --set-rpath '$ORIGIN' {} +
wheel pack --dest-dir "$scratch/built" "$scratch"/unpacked/*
auditwheel repair --plat "manylinux_2_28_$(uname -m)" --only-plat --wheel-dir "$scratch/checked" "$scratch"/built/*.whl

cd "$scratch"
python3 -m venv user
user/bin/pip install -q "$(echo checked/*.whl)[cu13]"
LATHE_CACHE_DIR=cache user/bin/lathe warmup "$root/config/example.json" --target sm_90

mkdir -p "$root/dist"
cp -v built/*.tar.gz checked/*.whl "$root/dist"
