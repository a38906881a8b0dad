# shellcheck shell=bash
# Where ci/setup puts the tools that Debian does not have. To be sourced in the checkout.

tools=${LEANCOMM_CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/leancomm-ci}
# The oldest Rust that the crates support.
oldest_rust=1.90.0
# The oldest for the adapters. It also writes the listings of the API.
adapters_rust=1.95.0
# The oldest PyTorch that adapters/torch supports.
oldest_torch=2.8
# The NCCL that the bindings are made from.
newest_nccl=2.32.7
# With it, the oldest that they may meet, and the one that PyTorch for CUDA 13 brings.
# shellcheck disable=SC2034 # Those who source this use it.
nccl_packages=("nvidia-nccl-cu12==$newest_nccl" nvidia-nccl-cu12==2.27.3 nvidia-nccl-cu13==2.28.9)
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export tools oldest_torch oldest_rust adapters_rust newest_nccl PATH=$tools/bin:$PATH

# cargo on the adapters. Always the same Rust, packages and features, so that the frameworks are built once.
adapters() {
  PATH=$tools/rust-$adapters_rust/bin:$PATH MPICC=mpicc.openmpi cargo "$1" --locked --manifest-path adapters/Cargo.toml \
    --target-dir "$target/adapters" --workspace --features mpi,leancomm-training/cuda,leancomm-burn/train "${@:2}"
}
