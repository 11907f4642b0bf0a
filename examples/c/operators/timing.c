/* `timing RANKS` compares the mesh AllGather with the built-in one. They take five turns each.
 * Before each call a rank rewrites its input and meets the others. A time is the slowest rank's
 * median. */

#define _POSIX_C_SOURCE 200809L
#include <string.h>
#include <time.h>

#include "../check.h"
#include "operators.h"
#include "world.h"

enum { MIB = 1 << 20, TURNS = 5, MOST_CALLS = 400 };

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double time_call(const World *world, bool is_custom, void *mine, void *all, uint64_t bytes) {
    memset(mine, rand(), bytes);
    CHECK(HcclBarrier(world->comm, world->stream));
    CHECK(aclrtSynchronizeStream(world->stream));
    double start = microseconds();
    CHECK(is_custom
              ? custom_all_gather(mine, all, bytes, world->comm, world->stream)
              : HcclAllGather(mine, all, bytes, HCCL_DATA_TYPE_UINT8, world->comm, world->stream));
    CHECK(aclrtSynchronizeStream(world->stream));
    return microseconds() - start;
}

static void measure(const World *world) {
    if (world->rank == 0) printf("output (MiB)  built-in (us)  custom (us)  ratio\n");
    for (uint64_t total = MIB; total <= 256 * MIB; total *= 4) {
        uint64_t bytes = total / world->size, calls = smaller(MOST_CALLS, 15 + 1024 * MIB / total);
        void *mine = allocate(bytes), *all = allocate(total);
        double times[2][MOST_CALLS], medians[2];
        for (uint64_t turn = 0; turn < 2 * TURNS; turn++) {
            for (uint64_t call = turn / 2; call < calls; call += TURNS) {
                times[turn % 2][call] = time_call(world, turn % 2, mine, all, bytes);
            }
        }
        for (int kind = 0; kind < 2; kind++) {
            qsort(times[kind], calls, sizeof(double), compare);
            medians[kind] = times[kind][calls / 2];
        }
        CHECK(HcclAllReduce(medians, medians, 2, HCCL_DATA_TYPE_FP64, HCCL_REDUCE_MAX, world->comm,
                            world->stream));
        CHECK(aclrtSynchronizeStream(world->stream));
        CHECK(aclrtFree(mine) || aclrtFree(all));
        if (world->rank > 0) continue;
        printf("%12u %14.0f %12.0f %6.2f\n", (unsigned)(total / MIB), medians[0], medians[1],
               medians[1] / medians[0]);
    }
}

int main(int argc, char **argv) { return run_ranks(argc, argv, measure); }
