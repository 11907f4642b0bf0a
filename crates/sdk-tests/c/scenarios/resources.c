/* A thousand rounds of creating, using and destroying leave nothing behind. */

#include <dirent.h>
#include <malloc.h>

#include "../harness/harness.h"

enum { WARM_UP = 20, ROUNDS = 1000 };

/* The C library keeps a few thread stacks for reuse, and tables keep their room. A leak of one
 * mapping or of one smallest block in each round is well above these. */
enum { SPARE_MAPPINGS = 40, SPARE_HEAP_BYTES = 16 * ROUNDS };

typedef struct {
    size_t descriptors, threads, mappings, shared_mappings, heap_bytes;
} Usage;

static size_t entries(const char *path) {
    DIR *folder = opendir(path);
    size_t count = 0;
    while (readdir(folder)) count++;
    OK(closedir(folder));
    return count;
}

static Usage usage(void) {
    Usage now = {entries("/proc/self/fd"), entries("/proc/self/task"), 0, 0, mallinfo2().uordblks};
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char rights[5]; fscanf(maps, "%*s %4s%*[^\n]", rights) == 1; now.mappings++) {
        now.shared_mappings += rights[3] == 's';
    }
    OK(fclose(maps));
    return now;
}

static void use_everything(Rank *me) {
    aclrtContext usual, context;
    aclrtEvent event;
    HcclComm child;
    HcclCommConfig config = unset_config();
    OK(aclrtGetCurrentContext(&usual));
    OK(aclrtCreateContext(&context, me->id));
    OK(aclrtCreateStream(&me->stream));
    OK(aclrtCreateEvent(&event));
    OK(join(me, &config));
    OK(HcclCreateSubCommConfig(&me->comm, 2, ((uint32_t[]){0, 1}), 1, me->id, &config, &child));

    enum { COUNT = 20000 };
    int32_t *buffer = numbers(me->id, COUNT);
    OK(HcclAllReduce(buffer, buffer, COUNT, INT32, SUM, me->comm, me->stream));
    OK(HcclBarrier(child, me->stream));
    OK(aclrtLaunchCallback(free, NULL, ACL_CALLBACK_BLOCK, me->stream));
    OK(aclrtRecordEvent(event, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(has_sums(buffer, COUNT, 2, 0));

    const size_t granule = 2 << 20;
    void *range;
    aclrtDrvMemHandle block;
    HcclCommSymWindow window;
    aclrtPhysicalMemProp properties = {.location = {me->id, ACL_MEM_LOCATION_TYPE_DEVICE}};
    OK(aclrtReserveMemAddress(&range, granule, 0, NULL, 0));
    OK(aclrtMallocPhysical(&block, granule, &properties, 0));
    OK(aclrtMapMem(range, granule, 0, block, 0));
    OK(HcclCommSymWinRegister(me->comm, range, granule, &window, 1));
    OK(HcclCommSymWinDeregister(window));
    OK(aclrtUnmapMem(range));
    OK(aclrtFreePhysical(block));
    OK(aclrtReleaseMemAddress(range));

    OK(aclrtFree(buffer));
    OK(HcclCommDestroy(child));
    OK(HcclCommDestroy(me->comm));
    OK(aclrtDestroyEvent(event));
    OK(aclrtDestroyStream(me->stream));
    OK(aclrtDestroyContext(context));
    OK(aclrtSetCurrentContext(usual));
}

static void repeat(Rank *me) {
    for (int round = 0; round < WARM_UP; round++) use_everything(me);
    meet();
    Usage before = usage();
    meet();
    for (int round = 0; round < ROUNDS; round++) use_everything(me);
    meet();
    EVENTUALLY(usage().descriptors <= before.descriptors);
    EVENTUALLY(usage().threads <= before.threads);
    EVENTUALLY(usage().shared_mappings <= before.shared_mappings);
    EVENTUALLY(usage().mappings <= before.mappings + SPARE_MAPPINGS);
    EVENTUALLY(usage().heap_bytes <= before.heap_bytes + SPARE_HEAP_BYTES);
}

TEST(processes_leave_nothing_behind) {
    mallopt(M_ARENA_MAX, 1);
    on_processes(2, repeat);
}

TEST(threads_leave_nothing_behind) {
    mallopt(M_ARENA_MAX, 1);
    on_threads(2, repeat);
}
