/* One process with a thread for each device. Every rank adds its number to a shared total. */

#include <acl/acl.h>
#include <hccl/hccl.h>
#include <pthread.h>

#include "check.h"

enum { RANKS = 4 };

static HcclRootInfo root;

struct rank {
    pthread_t thread;
    int number;
    float total;
};

static void *run_rank(void *argument) {
    struct rank *rank = argument;
    HcclComm comm;
    aclrtStream stream;
    CHECK(aclrtSetDevice(rank->number));
    CHECK(HcclCommInitRootInfo(RANKS, &root, rank->number, &comm));
    CHECK(aclrtCreateStream(&stream));

    float share = (float)rank->number;
    size_t bytes = sizeof share;
    void *buffer;
    CHECK(aclrtMalloc(&buffer, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    CHECK(aclrtMemcpy(buffer, bytes, &share, bytes, ACL_MEMCPY_HOST_TO_DEVICE));
    CHECK(HcclAllReduce(buffer, buffer, 1, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, comm, stream));
    CHECK(aclrtSynchronizeStream(stream));
    CHECK(aclrtMemcpy(&rank->total, bytes, buffer, bytes, ACL_MEMCPY_DEVICE_TO_HOST));

    CHECK(aclrtFree(buffer));
    CHECK(HcclCommDestroy(comm));
    CHECK(aclrtDestroyStream(stream));
    CHECK(aclrtResetDevice(rank->number));
    return NULL;
}

int main(void) {
    CHECK(aclInit(NULL));
    CHECK(HcclGetRootInfo(&root));

    struct rank ranks[RANKS];
    for (int i = 0; i < RANKS; i++) {
        ranks[i].number = i;
        CHECK(pthread_create(&ranks[i].thread, NULL, run_rank, &ranks[i]));
    }
    for (int i = 0; i < RANKS; i++) {
        CHECK(pthread_join(ranks[i].thread, NULL));
        printf("rank %d has the total %g\n", i, ranks[i].total);
    }
    CHECK(aclFinalize());
    return 0;
}
