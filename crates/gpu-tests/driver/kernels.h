// The library's kernels, compiled for the host.

#include <cstring>

#define __global__
#define __device__
#define __noinline__
#define __grid_constant__
#define __threadfence_system() __atomic_thread_fence(__ATOMIC_SEQ_CST)

static struct {
    unsigned x;
} gridDim, blockDim, blockIdx, threadIdx;

#include "../../hcomm/src/cuda/kernels.cu"

using Kernel = void (*)(Job);

static void run_grid(Kernel kernel, const Job &job, unsigned blocks, unsigned threads) {
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel(job);
    }
}
