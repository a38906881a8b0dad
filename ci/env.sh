# shellcheck shell=bash
# Where ci/setup puts the tools that Debian does not have. To be sourced.

tools=${LEANCOMM_CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/leancomm-ci}
# The oldest Rust that the crates support.
oldest_rust=1.90.0
# The oldest for the adapters. It also writes the listings of the API.
adapters_rust=1.95.0
# The NCCL that the bindings are made from, and the oldest that they may meet.
newest_nccl=2.32.7
oldest_nccl=2.27.3
export tools oldest_rust adapters_rust newest_nccl oldest_nccl PATH=$tools/bin:$PATH
