# shellcheck shell=bash
# Where ci/setup puts the tools that Debian does not have. To be sourced.

tools=${LEANCOMM_CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/leancomm-ci}
# The oldest Rust that the crates support.
oldest_rust=1.90.0
export tools oldest_rust PATH=$tools/bin:$PATH
