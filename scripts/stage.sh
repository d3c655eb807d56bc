# shellcheck shell=bash
# stage NAME COMMAND...: runs the command, and prints how long it took.
stage() {
  local name=$1 start=$SECONDS
  shift
  "$@"
  printf '== %s: %d s\n' "$name" $((SECONDS - start))
}
