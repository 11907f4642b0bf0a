/* Any MPI, started by its own launcher. Its errors end the job. */
#include <mpi.h>

#include "library.h"

#define WORLD MPI_COMM_WORLD

void library_start(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
}

void library_connect(void) {}

void *library_allocate(size_t bytes) {
    void *memory;
    MPI_Alloc_mem(bytes, MPI_INFO_NULL, &memory);
    return memory;
}

void library_queue(const Call *call) {
    void *in = call->input, *out = call->output;
    int block = call->block;
    if (call->type != F32) fail("MPI has no 16-bit floats");
    switch (call->operation) {
    case ALL_REDUCE: MPI_Allreduce(in, out, block * ranks, MPI_FLOAT, MPI_SUM, WORLD); break;
    case ALL_GATHER: MPI_Allgather(in, block, MPI_FLOAT, out, block, MPI_FLOAT, WORLD); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, block, MPI_FLOAT, MPI_SUM, WORLD); break;
    case BROADCAST: MPI_Bcast(in, block * ranks, MPI_FLOAT, 0, WORLD); break;
    case ALL_TO_ALL: MPI_Alltoall(in, block, MPI_FLOAT, out, block, MPI_FLOAT, WORLD); break;
    }
}

void library_complete(void) {}

void library_stop(void) { MPI_Finalize(); }
