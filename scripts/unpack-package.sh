#!/usr/bin/env bash
# Unpacks a Debian or Ubuntu package into a folder, with no root and no change to the system.
# Usage: unpack-package.sh FOLDER PACKAGE
set -euo pipefail
mkdir -p "$1/lists/partial" "$1/cache"
cd "$1"
apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o "APT::Sandbox::User=$(id -un)")
if [ ! -e updated ]; then
  "${apt[@]}" update
  touch updated
fi
"${apt[@]}" download "$2"
dpkg-deb --extract "$2"_*.deb .
