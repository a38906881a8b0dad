# shellcheck shell=bash
# Running a command under a time limit, so that it leaves no process behind. To be sourced.

is_interrupted=false
trap 'is_interrupted=true' HUP INT TERM

# The live processes of a session, and their descendants that have started sessions of their own.
processes_of() {
  cat /proc/[0-9]*/stat 2>/dev/null | awk -v session="$1" '
    { pid = $1; sub(/.*\) /, "") }
    $1 != "Z" { parent[pid] = $2; is_member[pid] = $4 == session }
    END {
      for (pid in parent) {
        for (at = pid; at in parent && !is_member[at]; at = parent[at]);
        if (is_member[at]) print pid
      }
    }'
}

# in_session SECONDS COMMAND...: returns the command's status, or 124 at the limit. A process group
# would not do, as `timeout` and the launchers make groups of their own.
in_session() {
  local session status pids tries
  setsid timeout --kill-after 2 "$@" </dev/null &
  session=$!
  # A trapped signal ends the wait.
  if $is_interrupted; then status=130; else wait "$session"; status=$?; fi
  # A process that is stuck in the driver may not die at all.
  for ((tries = 0; tries < 30; tries++)); do
    mapfile -t pids < <(processes_of "$session")
    [ ${#pids[@]} -gt 0 ] || return "$status"
    kill -KILL "${pids[@]}" 2>/dev/null
    sleep 0.1
  done
  echo "these processes have survived SIGKILL: ${pids[*]}"
  return "$status"
}
