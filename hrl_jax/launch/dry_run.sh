# shellcheck shell=bash
# Runs a command, or only prints it if the script that sources this file has set dry_run=true.
run() {
  if ${dry_run:?}; then
    printf '%q ' "$@"
    echo
  else
    "$@"
  fi
}
