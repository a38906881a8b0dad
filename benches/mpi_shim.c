/* The MPI calls that `versus` times, behind names and types that are the same for every MPI.
 * MPI's default error handler ends the job, so there are no return codes to check. */
#include <mpi.h>
#include <stdlib.h>

static int rank, size;

/* Open MPI has a ring only for the form with counts. */
static int has_forced_reduce_scatter;

void shim_init(void) {
    MPI_Init(0, 0);
    has_forced_reduce_scatter = getenv("OMPI_MCA_coll_tuned_reduce_scatter_algorithm") != 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
}

void shim_finalize(void) { MPI_Finalize(); }

int shim_size(void) { return size; }

const char *shim_version(void) {
    static char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(version, &length);
    return version;
}

/* In the order of `Case`. */
enum { ALLREDUCE, ALLREDUCE_INTO, BROADCAST, REDUCE, ALLGATHER, ALLGATHERV, REDUCE_SCATTER, ALLTOALL,
       ALLTOALLV, GATHER, SCATTER, SEND_RECV, EXCHANGE, ISEND, ISEND_TAGGED };

/* `count` is that of one block. Where blocks differ, `counts` and `starts` describe them. */
void shim_call(int which, const float *src, float *dst, int count, int root, const int *counts, const int *starts) {
    MPI_Comm all = MPI_COMM_WORLD;
    MPI_Datatype f32 = MPI_FLOAT;
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    switch (which) {
    case ALLREDUCE: MPI_Allreduce(MPI_IN_PLACE, dst, count, f32, MPI_SUM, all); break;
    case ALLREDUCE_INTO: MPI_Allreduce(src, dst, count, f32, MPI_SUM, all); break;
    case BROADCAST: MPI_Bcast(dst, count, f32, root, all); break;
    case REDUCE: MPI_Reduce(rank == root ? MPI_IN_PLACE : dst, rank == root ? dst : 0, count, f32, MPI_SUM, root, all); break;
    case ALLGATHER: MPI_Allgather(src, count, f32, dst, count, f32, all); break;
    case ALLGATHERV: MPI_Allgatherv(src, counts[rank], f32, dst, counts, starts, f32, all); break;
    case REDUCE_SCATTER:
        if (has_forced_reduce_scatter) MPI_Reduce_scatter(src, dst, counts, f32, MPI_SUM, all);
        else MPI_Reduce_scatter_block(src, dst, count, f32, MPI_SUM, all);
        break;
    case ALLTOALL: MPI_Alltoall(src, count, f32, dst, count, f32, all); break;
    case ALLTOALLV: MPI_Alltoallv(src, counts, starts, f32, dst, counts, starts, f32, all); break;
    case GATHER: MPI_Gather(src, count, f32, dst, count, f32, root, all); break;
    case SCATTER: MPI_Scatter(src, count, f32, dst, count, f32, root, all); break;
    case SEND_RECV:
        if (rank == root) MPI_Send(src, count, f32, next, 0, all);
        if (previous == root) MPI_Recv(dst, count, f32, root, 0, all, MPI_STATUS_IGNORE);
        break;
    case EXCHANGE: MPI_Sendrecv(src, count, f32, next, 0, dst, count, f32, previous, 0, all, MPI_STATUS_IGNORE); break;
    case ISEND:
    case ISEND_TAGGED: {
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Irecv(dst, count, f32, previous, which == ISEND_TAGGED, all, &requests[0]);
        MPI_Isend(src, count, f32, next, which == ISEND_TAGGED, all, &requests[1]);
        MPI_Waitall(2, requests, statuses);
        break;
    }
    }
}
