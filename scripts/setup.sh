#!/usr/bin/env bash
# Installs what is missing on Debian 12, Ubuntu 24.04 or later. System packages need root or sudo;
# Python packages go into .venv. With --dev, also what the library's tests need.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/wheels.sh

packages=(g++ make cmake nlohmann-json3-dev libxxhash-dev)
wheels=()
if [ "${1:-}" = --dev ]; then
  packages+=(catch2 ccache libboost-context-dev libdlpack-dev git ninja-build pkg-config python3-dev python3-venv)
fi
if [ ! -e "${CUDA_HOME:-/usr/local/cuda}/include/nvrtc.h" ]; then
  # NVRTC must not be newer than the driver's CUDA.
  if nvidia-smi 2>/dev/null | grep 'CUDA Version: 12' >/dev/null; then
    wheels+=(nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12)
  else
    wheels+=('nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*')
  fi
fi
[ ${#wheels[@]} -eq 0 ] || packages+=(python3-venv)

missing=()
for package in "${packages[@]}"; do
  status=$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null || true)
  [ "$status" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
  echo "Installing ${missing[*]}"
  as_root=(env DEBIAN_FRONTEND=noninteractive)
  [ "$(id -u)" -eq 0 ] || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get -qq update
  "${as_root[@]}" apt-get -qq install -y --no-install-recommends "${missing[@]}" >/dev/null
fi

if [ ${#wheels[@]} -gt 0 ]; then
  install_wheels "${wheels[@]}"
fi

if [ "${1:-}" = --dev ]; then
  install_apart nvrtc-12.4 'nvidia-cuda-nvrtc-cu12==12.4.*'
  install_apart nvrtc-12.9 'nvidia-cuda-nvrtc-cu12==12.9.*'
  install_apart nvrtc-13 'nvidia-cuda-nvrtc==13.*'
fi
