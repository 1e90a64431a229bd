# shellcheck shell=bash

# Times the phases of a script, in the file that FULMEN_PHASES names. Without that variable, nothing is written.

# note_phase NAME START: notes a phase that began when $SECONDS was START.
note_phase() {
  local seconds=$((SECONDS - $2))
  printf '%3d:%02d  %s\n' $((seconds / 60)) $((seconds % 60)) "$1" >>"${FULMEN_PHASES:-/dev/null}"
}

# phase NAME COMMAND...: runs the command as a phase, and returns its status.
phase() {
  local name=$1 start=$SECONDS status=0
  shift
  "$@" || status=$?
  ((status == 0)) || name+=", which FAILED"
  note_phase "$name" "$start"
  return "$status"
}
