/* Calls that would run past the end of the runtime's memory. */

#include <hccl/hccl_res.h>

#include "../harness/harness.h"

#define OVERRUNS(call) FAILS_WITH(HCCL_E_PARA, call, "its allocation ends after")
#define COPY_OVERRUNS(call) FAILS_WITH(ACL_ERROR_INVALID_PARAM, call, "its allocation ends after")
#define ANY ACL_MEMCPY_DEFAULT

static void *exactly(size_t bytes) {
    void *block;
    OK(aclrtMalloc(&block, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    return block;
}

/* `tight` is one element short in each call, which its padding would hide. */
static void overrun_every_call(Rank *me) {
    enum { N = 5, ALL = 2 * N };
    int32_t *tight = exactly(4 * (ALL - 1)), *half = tight + N, *roomy = blank(ALL);
    uint64_t counts[] = {N, N}, places[] = {0, N}, matrix[] = {N, N, N, N};
    uint32_t peer = 1 - me->id;
    HcclComm comm = me->comm;
    OVERRUNS(HcclAllReduce(tight, roomy, ALL, INT32, SUM, comm, NULL));
    OVERRUNS(HcclAllReduce(roomy, tight, ALL, INT32, SUM, comm, NULL));
    OVERRUNS(HcclBroadcast(tight, ALL, INT32, 0, comm, NULL));
    OVERRUNS(HcclReduce(roomy, tight, ALL, INT32, SUM, me->id, comm, NULL));
    OVERRUNS(HcclScatter(tight, roomy, N, INT32, me->id, comm, NULL));
    OVERRUNS(HcclAllGather(roomy, tight, N, INT32, comm, NULL));
    OVERRUNS(HcclAllGather(half, roomy, N, INT32, comm, NULL));
    OVERRUNS(HcclReduceScatter(tight, roomy, N, INT32, SUM, comm, NULL));
    OVERRUNS(HcclAlltoAll(roomy, N, INT32, tight, N, INT32, comm, NULL));
    OVERRUNS(HcclAllGatherV(roomy, N, tight, counts, places, INT32, comm, NULL));
    OVERRUNS(HcclReduceScatterV(roomy, counts, places, half, N, INT32, SUM, comm, NULL));
    OVERRUNS(HcclAlltoAllV(tight, counts, places, INT32, roomy, counts, places, INT32, comm, NULL));
    OVERRUNS(HcclAlltoAllVC(roomy, matrix, INT32, tight, INT32, comm, NULL));
    OVERRUNS(HcclAlltoAllVC(roomy, exactly(3 * 8), INT32, blank(ALL), INT32, comm, NULL));
    OVERRUNS(HcclSend(tight, ALL, INT32, peer, comm, NULL));
    OVERRUNS(HcclRecv(half, N, INT32, peer, comm, NULL));
    HcclSendRecvItem items[] = {{HCCL_SEND, roomy, N, INT32, peer}, {HCCL_RECV, half, N, INT32, peer}};
    OVERRUNS(HcclBatchSendRecv(items, 2, comm, NULL));
    OK(HcclGroupStart());
    OVERRUNS(HcclRecv(half, N, INT32, peer, comm, NULL));
    OK(HcclGroupEnd());

    ThreadHandle thread;
    OK(HcclThreadAcquireWithStream(comm, COMM_ENGINE_CPU_TS, me->stream, 1, &thread));
    OVERRUNS(HcommLocalCopyOnThread(thread, tight, roomy, 4 * ALL));
    OVERRUNS(HcommLocalReduceOnThread(thread, roomy, tight, ALL, HCOMM_DATA_TYPE_INT32, 0));

    /* A buffer that this rank does not need is not measured. */
    int32_t *own = numbers(me->id, ALL);
    OK(HcclReduce(own, me->id ? tight : roomy, ALL, INT32, SUM, 0, comm, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(me->id ? is_blank(roomy, ALL) : has_sums(roomy, ALL, 2, 0));
}

TEST(every_call_keeps_within_its_blocks) { on_joined_processes(2, overrun_every_call); }

TEST(copies_reach_a_block_s_last_byte_from_anywhere_and_no_further) {
    const size_t sizes[] = {1, 128, 129, 16384, 100001, (2 << 20) - 1, 2 << 20, (4 << 20) + 1};
    char *plain = calloc(5, 1 << 20), *host;
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        char *block = exactly(sizes[i]);
        const size_t offsets[] = {0, sizes[i] / 2, sizes[i] - 1};
        exactly(1);
        for (size_t j = 0; j < LENGTH(offsets); j++) {
            char *at = block + offsets[j];
            size_t room = sizes[i] - offsets[j];
            OK(aclrtMemset(at, SIZE_MAX, 1, room));
            COPY_OVERRUNS(aclrtMemset(at, SIZE_MAX, 1, room + 1));
            COPY_OVERRUNS(aclrtMemsetAsync(at, SIZE_MAX, 1, room + 1, NULL));
            COPY_OVERRUNS(aclrtMemcpy(plain, SIZE_MAX, at, room + 1, ANY));
            COPY_OVERRUNS(aclrtMemcpyAsync(at, SIZE_MAX, plain, room + 1, ANY, NULL));
        }
        OK(aclrtMemset(block + sizes[i], 0, 1, 0));
        OK(aclrtFree(block));
        FAILS(aclrtMemset(block, 1, 1, 1), "was freed");
    }
    OK(aclrtMallocHost((void **)&host, 10));
    COPY_OVERRUNS(aclrtMemcpy(host, 11, plain, 11, ANY));
    OK(aclrtMallocAlign32((void **)&host, 33, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtMemset(host, SIZE_MAX, 1, 64));
    COPY_OVERRUNS(aclrtMemset(host, SIZE_MAX, 1, 65));
}

TEST(a_buffer_ends_where_its_mappings_do) {
    const size_t granule = 2 << 20;
    aclrtPhysicalMemProp properties = {.location = {0, ACL_MEM_LOCATION_TYPE_DEVICE}};
    char *range;
    OK(aclrtReserveMemAddress((void **)&range, 2 * granule, 0, NULL, 0));
    FAILS(aclrtMemset(range, 1, 1, 1), "unmapped");
    for (size_t mapped = granule; mapped <= 2 * granule; mapped += granule) {
        aclrtDrvMemHandle block;
        OK(aclrtMallocPhysical(&block, granule, &properties, 0));
        OK(aclrtMapMem(range + mapped - granule, granule, 0, block, 0));
        OK(aclrtMemset(range + 4, SIZE_MAX, 1, mapped - 4));
        COPY_OVERRUNS(aclrtMemset(range + 4, SIZE_MAX, 1, mapped - 3));
        OVERRUNS(HcclBroadcast(range, mapped, INT32, 0, alone().comm, NULL));
    }
    OK(aclrtUnmapMem(range));
    FAILS(aclrtMemset(range, 1, 1, 1), "unmapped");
}
