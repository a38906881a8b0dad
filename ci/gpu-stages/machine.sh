# shellcheck shell=bash
# What the machine has, and the variables that all stages share. To be sourced.

fact() { printf '%-10s %s\n' "$1" "$2"; }

# Prints the facts. Sets `missing` to the reason why nothing can run on a GPU, and `is_simulated`.
# shellcheck disable=SC2034 # The caller reads those two.
prepare_machine() {
  export NCCL_SOCKET_IFNAME=lo BKCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo LEANCOMM_IFNAME=lo NCCL_IB_DISABLE=1
  # The deadline is below a step's limit, so that leancomm can say whom it waited for.
  export NCCL_DEBUG=${NCCL_DEBUG:-WARN} LEANCOMM_TIMEOUT=${LEANCOMM_TIMEOUT:-30}
  # leancomm looks in the usual places itself. Python knows the unusual ones.
  if [ -z "${LEANCOMM_NCCL_LIB-}" ]; then
    LEANCOMM_NCCL_LIB=$(timeout 20 python3 -c 'import nvidia.nccl as n; print(list(n.__path__)[0] + "/lib")' 2>/dev/null)
  fi
  export LEANCOMM_NCCL_LIB GPUS CORES

  local findings=$TMPDIR/doctor
  missing='' is_simulated=false
  in_session 45 ./leancomm doctor >"$findings" 2>&1
  local status=$?
  # nproc would obey these.
  CORES=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)

  fact date "$(date -u '+%F %T UTC')"
  fact processor "$CORES logical cores, $(sed -n '/^model name/{s/.*: //p;q}' /proc/cpuinfo); Linux $(uname -r)"
  [ "$status" = 0 ] || cat "$findings"
  "prepare_$PLACE" "$findings"
  if grep -q 'Simulated GPU' "$findings"; then
    is_simulated=true
    fact SIMULATED "This is the simulator. It shows that the bundle runs, and nothing about a device."
  fi
  if ((status == 124 || status == 137)); then missing="leancomm doctor hangs"; fi
  fact settings "$(env | grep -E '^(NCCL_|BKCL_|XPU_VISIBLE_|LEANCOMM_NCCL_MODE=|CUDA_(DEVICE|VISIBLE|MODULE|LAUNCH)_|LARGEST_MIB=)' | sort | paste -sd ' ')"
}

# These two take the doctor's findings, and set GPUS to the number of devices.
# shellcheck disable=SC2034 # As above.
prepare_xpu() {
  grep -E '^(leancomm|hint|XPU shim|runtime|BKCL|reduces|lacks|XPUs) ' "$1"
  if command -v xpu-smi >/dev/null; then timeout -s KILL 10 xpu-smi 2>&1 | sed 's/^/xpu-smi /'; fi
  GPUS=$(sed -n 's/^XPUs  *\([0-9]*\)$/\1/p' "$1")
  if ! grep -q '^BKCL ' "$1"; then
    missing="found no shim; pass --sdk"
  elif ((${GPUS:-0} < 2)); then
    missing="found fewer than 2 XPUs"
  fi
}

# shellcheck disable=SC2034 # As above.
prepare_cuda() {
  grep -E '^(leancomm|hint|driver|cuda:[0-9]+|NCCL) ' "$1"
  if command -v nvidia-smi >/dev/null; then
    timeout -s KILL 10 nvidia-smi --query-gpu=index,name,memory.total,driver_version --format=csv,noheader 2>&1 |
      sed 's/^/nvidia-smi /'
  fi
  GPUS=$(grep -c '^cuda:' "$1")
  LEANCOMM_NCCL_LIB=$(sed -n 's/^NCCL  *[0-9.]* at //p' "$1")
  if [ "$GPUS" = 0 ]; then
    missing="found no GPU"
  elif [ -z "$LEANCOMM_NCCL_LIB" ]; then
    missing="found no NCCL"
  fi
  if [ "$GPUS" = 1 ]; then
    fact ranks "Two share the one GPU and talk through loopback, so the bandwidth is not a GPU link's."
    # Ranks that seem to be on different hosts would make NCCL probe for NVLink between hosts.
    export NCCL_MNNVL_ENABLE=0
  fi
  if [ -n "${NCCL_COMM_BLOCKING+set}" ]; then
    fact ignored "NCCL_COMM_BLOCKING, which would override the mode of every communicator"
    unset NCCL_COMM_BLOCKING
  fi
}
