# shellcheck shell=bash
# Installs into .venv. Only the few modules that are imported get compiled, which saves minutes.
install_wheels() {
  [ -x .venv/bin/pip ] || python3 -m venv .venv
  echo "Installing into .venv: $*"
  .venv/bin/pip install -q --no-compile "$@"
}

# install_apart FOLDER ARGUMENTS...: what only some tests see, in .venv/others/FOLDER.
install_apart() {
  [ -d ".venv/others/$1" ] || install_wheels --no-warn-conflicts --target ".venv/others/$1" "${@:2}"
}
