/* Times an AllReduce among ranks that are threads, beside a copy on the device.
 *
 *     threads RANKS MEBIBYTES
 *
 * Both rates count every byte that is read or written once: 2 x RANKS x the size for the AllReduce. */

#include <time.h>

#include "../../sdk-tests/c/harness/harness.h"

/* An idle GPU has a slow clock, and ten calls would take only a millisecond. */
enum { WARM_UP = 100, TIMED = 100 };

static size_t size;

static double now(void) {
    struct timespec time;
    OK(clock_gettime(CLOCK_MONOTONIC, &time));
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* The seconds of one call. Only rank 0 copies. */
static double timed(Rank *me, void *from, void *into, bool copies) {
    double start = 0;
    for (int call = 0; call < WARM_UP + TIMED; call++) {
        if (call == WARM_UP) {
            OK(aclrtSynchronizeStream(me->stream));
            meet();
            start = now();
        }
        if (!copies)
            OK(HcclAllReduce(from, into, size / 4, HCCL_DATA_TYPE_FP32, SUM, me->comm, me->stream));
        else if (me->id == 0)
            OK(aclrtMemcpyAsync(into, size, from, size, ACL_MEMCPY_DEVICE_TO_DEVICE, me->stream));
    }
    OK(aclrtSynchronizeStream(me->stream));
    meet();
    return (now() - start) / TIMED;
}

static void measure(Rank *me) {
    void *from, *into;
    OK(aclrtMalloc(&from, size, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtMalloc(&into, size, ACL_MEM_MALLOC_HUGE_FIRST));
    double copy = timed(me, from, into, true), reduce = timed(me, from, into, false);
    double copy_rate = 2e-9 * size / copy, reduce_rate = 2e-9 * me->size * size / reduce;
    if (me->id != 0) return;
    printf("copy       %10.1f us %8.1f GB/s\n", 1e6 * copy, copy_rate);
    printf("AllReduce  %10.1f us %8.1f GB/s, %.0f%% of the copy's\n", 1e6 * reduce, reduce_rate,
           100 * reduce_rate / copy_rate);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    size = (size_t)atoi(argv[2]) << 20;
    on_joined_threads(atoi(argv[1]), measure);
}
