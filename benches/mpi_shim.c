/* The MPI calls that versus-mpi times, behind names and types that are the same for every MPI.
 * MPI's default error handler ends the job, so there are no return codes to check. */
#include <mpi.h>

void shim_init(void) { MPI_Init(0, 0); }

void shim_finalize(void) { MPI_Finalize(); }

int shim_size(void) {
    int size;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    return size;
}

const char *shim_version(void) {
    static char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(version, &length);
    return version;
}

/* In place if src is null. */
void shim_allreduce(const float *src, float *dst, int count) {
    MPI_Allreduce(src ? src : MPI_IN_PLACE, dst, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void shim_broadcast(float *buf, int count, int root) {
    MPI_Bcast(buf, count, MPI_FLOAT, root, MPI_COMM_WORLD);
}
