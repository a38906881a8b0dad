# shellcheck shell=bash
# What the stages share. To be sourced.

# How many ranks a job on GPUs has, and what goes before each rank's program.
ranks=$GPUS per_rank=()
# shellcheck disable=SC2016,SC2034 # Each rank's own shell expands it, and the stages use them.
if [ "$GPUS" = 1 ]; then
  # NCCL lets ranks share a GPU if they seem to be on different hosts.
  ranks=2 per_rank=(sh -c 'NCCL_HOSTID=process-$$ exec "$@"' sh)
fi

output=$TMPDIR/output
steps=0 failed=() timed_out=()

headline() { echo "$1" >"$HEADLINE"; }

# step NAME SECONDS COMMAND...: runs the command and notes a failure. Its output is also in $output.
# The limit is a share of the stage's, so that one hang leaves time for the other steps.
step() {
  local name=$1 limit=$(($2 > 1 ? $2 : 1)) start=$SECONDS pid status
  shift 2
  echo "== $name: $*"
  : >"$output"
  timeout --kill-after 2 "$limit" "$@" >>"$output" 2>&1 &
  pid=$!
  # Not a pipe, which a stuck rank would hold open.
  tail -n +1 --follow --sleep-interval 0.1 --pid "$pid" "$output"
  wait "$pid"
  status=$?
  steps=$((steps + 1))
  if ((status != 0 && SECONDS - start >= limit)); then
    timed_out+=("$name")
  elif ((status != 0)); then
    failed+=("$name")
  fi
  echo "== $name: exit status $status after $((SECONDS - start)) s"
  return "$status"
}

joined() {
  local text
  printf -v text '%s, ' "$@"
  echo "${text%, }"
}

# finish HEADLINE: ends the stage, and adds the steps that went wrong to its headline.
finish() {
  local text=$1 status=0
  [ ${#timed_out[@]} = 0 ] || status=124 text+="${text:+; }timed out: $(joined "${timed_out[@]}")"
  [ ${#failed[@]} = 0 ] || status=1 text+="${text:+; }failed: $(joined "${failed[@]}")"
  headline "$text"
  exit "$status"
}

# A whole stage: one of versus-nccl's measurements in both of leancomm's modes.
versus_nccl() {
  local mode text=''
  for mode in blocking nonblocking; do
    step "$mode" $((STAGE_LIMIT / 2 - 3)) env LEANCOMM_NCCL_MODE=$mode \
      ./leancomm run -n "$ranks" --grace 1 -- "${per_rank[@]}" ./versus-nccl "$1" --largest-mib "$LARGEST_MIB" || continue
    text+="${text:+; }$mode: $(sed -n 's/^result: //p' "$output")"
    headline "$text"
  done
  finish "$text"
}
