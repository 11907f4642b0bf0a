/* Ranks that fork, as data loaders do. */

#include <sys/wait.h>

#include "../harness/harness.h"

enum { COUNT = 100000, CHILDREN = 6 };

static int32_t *input;
static atomic_int is_over;

/* Keeps taking the library's locks, so that children inherit them held. */
static void *keep_summing(void *rank) {
    Rank *me = rank;
    int32_t *sums = blank(COUNT), finished = 0;
    while (finished < (int32_t)me->size) {
        void *scrap;
        OK(HcclAllReduce(input, sums, COUNT, INT32, SUM, me->comm, me->stream));
        OK(aclrtMalloc(&scrap, 4096, ACL_MEM_MALLOC_HUGE_FIRST));
        OK(aclrtFree(scrap));
        finished = is_over;
        OK(HcclAllReduce(&finished, &finished, 1, INT32, SUM, me->comm, me->stream));
        OK(aclrtSynchronizeStream(me->stream));
        CHECK(has_sums(sums, COUNT, me->size, 0));
    }
    return NULL;
}

static void be_a_child(Rank *parent) {
    CHECK(has_numbers(input, COUNT, parent->id, 0));
    memset(input, 0x77, COUNT * sizeof *input);

    OK(aclInit(NULL));
    OK(aclrtSetDevice(0));
    Rank me = alone();
    FAILS(HcclBarrier(parent->comm, me.stream), "communicator was made before a fork");
    FAILS(HcclBarrier(me.comm, parent->stream), "stream was made before a fork");
    FAILS(HcclCommDestroy(parent->comm), "communicator was made before a fork");
    FAILS(aclrtFree(input), "in this process");
    check_all_reduce(&me);
    exit(0);
}

static void fork_in_mid_call(Rank *me) {
    pthread_t summer;
    OK(aclInit(NULL));
    input = numbers(me->id, COUNT);
    OK(pthread_create(&summer, NULL, keep_summing, me));
    for (int status, i = 0; i < CHILDREN; i++) {
        pid_t child = fork();
        if (child == 0) be_a_child(me);
        EQUAL(waitpid(child, &status, 0), child);
        EQUAL(status, 0);
    }
    is_over = 1;
    OK(pthread_join(summer, NULL));
}

TEST(children_get_errors_and_can_start_their_own_job) { on_joined_processes(2, fork_in_mid_call); }

TEST(children_leave_tcp_links_alone) {
    OK(setenv("HCCL_LINK", "tcp", 1));
    on_joined_processes(2, fork_in_mid_call);
}

TEST(a_child_keeps_what_blocks_and_mappings_held_at_the_fork) {
    const size_t granule = 2 << 20, bytes = COUNT * sizeof(int32_t);
    aclrtPhysicalMemProp properties = {.location = {0, ACL_MEM_LOCATION_TYPE_DEVICE}};
    aclrtDrvMemHandle physical;
    char *range;
    OK(aclrtReserveMemAddress((void **)&range, 3 * granule, 0, NULL, 0));
    OK(aclrtMallocPhysical(&physical, 2 * granule, &properties, 0));
    OK(aclrtMapMem(range, granule, 0, physical, 0));
    OK(aclrtMapMem(range + granule, 2 * granule, 0, physical, 0));
    int32_t *block = numbers(1, COUNT);
    int32_t *views[] = {block, memcpy(range, block, bytes), (int32_t *)(range + granule),
                        memcpy(range + 2 * granule, block, bytes)};
    int status, go[2];
    OK(pipe(go));
    pid_t child = fork();
    if (child == 0) {
        OK(close(go[1]));
        EQUAL(read(go[0], &status, 1), 0);
        for (size_t i = 0; i < LENGTH(views); i++) CHECK(has_numbers(views[i], COUNT, 1, 0));
        exit(0);
    }
    for (size_t i = 0; i < LENGTH(views); i++) memset(views[i], 0, bytes);
    OK(aclrtFree(block));
    OK(close(go[1]));
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}
