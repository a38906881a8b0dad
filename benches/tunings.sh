# shellcheck shell=bash
# The settings under which each peer is measured. To be sourced.

# tunings_of PEER: a line for each tuning, with its name and its variables.
tunings_of() {
    # glibc's `rep movsb` is slow on some processors.
    local vector=GLIBC_TUNABLES=glibc.cpu.x86_rep_movsb_threshold=0x40000000 base copies
    # By default glibc returns an MPI's temporary buffers to the kernel after each call.
    local kept="$vector:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x80000000"
    case $1 in
    # The default copies large messages through the kernel. Two copies through shared memory, with
    # larger eager messages, are often faster.
    openmpi4 | openmpi5)
        base="OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader"
        copies="OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_btl_vader_eager_limit=32768"
        if [ "$1" = openmpi5 ]; then
            base="OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm"
            copies="OMPI_MCA_smsc=^cma OMPI_MCA_btl_sm_eager_limit=32768"
        fi
        printf '%s\n' "default $base" "two-copies $base $copies" "two-vector-copies $base $copies $vector" \
            "kept-memory $base $copies $kept"
        ;;
    openmpi4-tcp)
        base="OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=127.0.0.1/32 LEANCOMM_TRANSPORT=tcp"
        local tcp=OMPI_MCA_btl_tcp tuned=OMPI_MCA_coll_tuned
        printf '%s\n' "default $base" \
            "eager $base ${tcp}_eager_limit=1048576 ${tcp}_rndv_eager_limit=1048576 ${tcp}_max_send_size=1048576" \
            "ring $base ${tuned}_use_dynamic_rules=1 ${tuned}_allreduce_algorithm=5 ${tuned}_allreduce_algorithm_segmentsize=524288" \
            "kept-memory $base $kept"
        ;;
    # Each tuning sets the algorithm of all four operations, and each operation's best counts.
    openmpi4-links)
        base="OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader,tcp OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_btl_tcp_if_exclude=lo"
        local tcp=OMPI_MCA_btl_tcp tuned=OMPI_MCA_coll_tuned
        local forced="$base ${tuned}_use_dynamic_rules=1 ${tcp}_eager_limit=1048576 ${tcp}_rndv_eager_limit=1048576 ${tcp}_max_send_size=1048576"
        printf '%s\n' "default $base" \
            "ring $forced ${tuned}_allreduce_algorithm=4 ${tuned}_allgather_algorithm=4 ${tuned}_reduce_scatter_algorithm=3 ${tuned}_bcast_algorithm=3 ${tuned}_bcast_algorithm_segmentsize=8192" \
            "halving $forced ${tuned}_allreduce_algorithm=6 ${tuned}_allgather_algorithm=2 ${tuned}_reduce_scatter_algorithm=2 ${tuned}_bcast_algorithm=9"
        ;;
    mpich)
        local posix=POSIX_INTRA_ALGORITHM=release_gather
        printf '%s\n' "default" "one-copy MPIR_CVAR_CH4_CMA_ENABLE=1" \
            "shared-collectives MPIR_CVAR_CH4_CMA_ENABLE=0 MPIR_CVAR_ALLREDUCE_$posix MPIR_CVAR_BCAST_$posix $vector" \
            "kept-memory $kept"
        ;;
    intel)
        base=I_MPI_FABRICS=shm
        printf '%s\n' "default $base" "avx2 $base I_MPI_SHM=bdw_avx2 $vector" "kept-memory $base I_MPI_SHM=bdw_avx2 $kept"
        ;;
    gloo) printf '%s\n' "ring" "bcube GLOO_BCUBE=1" ;;
    *) echo default ;;
    esac
}
