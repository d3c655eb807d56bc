# shellcheck shell=bash
# Installs into .venv. Only the few modules that are imported get compiled, which saves minutes.
install_wheels() {
  [ -x .venv/bin/pip ] || python3 -m venv .venv
  echo "Installing into .venv: $*"
  .venv/bin/pip install -q --no-compile "$@"
}

# For the gigabytes that the tests need: uv unpacks them ten times as fast.
install_test_wheels() {
  [ -x .venv/bin/uv ] || install_wheels 'uv==0.13.*'
  echo "Installing into .venv: $*"
  .venv/bin/uv pip install -q --no-cache --python .venv/bin/python "$@"
}

# install_apart FOLDER ARGUMENTS...: what only some tests see, in .venv/others/FOLDER.
install_apart() {
  [ -d ".venv/others/$1" ] || install_test_wheels --target ".venv/others/$1" "${@:2}"
}
