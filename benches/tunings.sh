# shellcheck shell=bash
# The settings under which each MPI is measured. To be sourced.

# tunings_of MPI: a line for each tuning, with its name and its variables.
tunings_of() {
    # glibc's `rep movsb` is slow on some processors.
    local vector=GLIBC_TUNABLES=glibc.cpu.x86_rep_movsb_threshold=0x40000000 base copies
    case $1 in
    openmpi4)
        # The default copies large messages through the kernel. Two copies through shared memory,
        # with larger eager messages, are often faster.
        base="OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader"
        copies="OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_btl_vader_eager_limit=32768"
        ;;
    esac
    printf '%s\n' "default $base" "two-copies $base $copies" "two-vector-copies $base $copies $vector"
}
