/* Null pointers, numbers out of range, and root info that cannot be used. */

#include "../harness/harness.h"

#define IS_NULL(call) FAILS_WITH(HCCL_E_PTR, call, "null")
#define IS_WRONG(call, words) FAILS_WITH(HCCL_E_PARA, call, words)

static void pass_bad_arguments(Rank *me) {
    HcclComm comm = me->comm, made;
    int32_t *in = blank(8), *out = blank(8);
    uint64_t ones[] = {1, 1, 1, 1}, places[] = {0, 1};
    IS_NULL(HcclAllReduce(NULL, out, 1, INT32, SUM, comm, NULL));
    IS_NULL(HcclAllReduce(in, NULL, 1, INT32, SUM, comm, NULL));
    IS_NULL(HcclBroadcast(NULL, 1, INT32, 0, comm, NULL));
    IS_NULL(HcclReduce(in, NULL, 1, INT32, SUM, me->id, comm, NULL));
    IS_NULL(HcclScatter(NULL, out, 1, INT32, me->id, comm, NULL));
    IS_NULL(HcclAllGatherV(in, 1, out, NULL, places, INT32, comm, NULL));
    IS_NULL(HcclReduceScatterV(in, ones, NULL, out, 1, INT32, SUM, comm, NULL));
    IS_NULL(HcclAlltoAllV(in, ones, places, INT32, out, NULL, places, INT32, comm, NULL));
    IS_NULL(HcclAlltoAllVC(in, NULL, INT32, out, INT32, comm, NULL));
    IS_NULL(HcclSend(NULL, 1, INT32, 1 - me->id, comm, NULL));
    IS_NULL(HcclBatchSendRecv(NULL, 1, comm, NULL));

    FAILS(HcclAllReduce(in, out, 1, 13, SUM, comm, NULL), "13");
    FAILS(HcclAllReduce(in, out, 1, HCCL_DATA_TYPE_RESERVED, SUM, comm, NULL), "255");
    FAILS(HcclAllReduce(in, out, 1, INT32, HCCL_REDUCE_RESERVED, comm, NULL), "4");
    IS_WRONG(HcclAllReduce(in, out, UINT64_MAX, INT32, SUM, comm, NULL), "");
    IS_WRONG(HcclAllReduce(in, in + 1, 4, INT32, SUM, comm, NULL), "");
    IS_WRONG(HcclBroadcast(in, 1, INT32, 22, comm, NULL), "22");
    IS_WRONG(HcclRecv(out, 1, INT32, 22, comm, NULL), "22");
    IS_WRONG(HcclAllGatherV(in, 2, out, ones, places, INT32, comm, NULL), "");
    IS_WRONG(HcclReduceScatterV(in, ones, places, out, 2, INT32, SUM, comm, NULL), "");
    IS_WRONG(HcclAlltoAll(in, 1, INT32, out, 2, INT32, comm, NULL), "");
    HcclSendRecvItem item = {HCCL_SEND_RECV_RESERVED, in, 1, INT32, 1 - me->id};
    IS_WRONG(HcclBatchSendRecv(&item, 1, comm, NULL), "");

    HcclCommConfig config = unset_config();
    uint32_t both[] = {0, 1}, twice[] = {me->id, me->id}, stranger[] = {me->id, 22};
    IS_WRONG(HcclCreateSubCommConfig(&comm, 2, both, 1, 1 - me->id, &config, &made), "");
    IS_WRONG(HcclCreateSubCommConfig(&comm, 2, both, 1, 2, &config, &made), "");
    IS_WRONG(HcclCreateSubCommConfig(&comm, 2, twice, 1, 0, &config, &made), "");
    IS_WRONG(HcclCreateSubCommConfig(&comm, 2, stranger, 1, 0, &config, &made), "22");
    IS_WRONG(HcclCreateSubCommConfig(&comm, 0, both, 1, 0, &config, &made), "");
    check_all_reduce(me);
}

TEST(a_refused_call_leaves_the_communicator_usable) { on_joined_processes(2, pass_bad_arguments); }

TEST(null_pointers_to_management_calls) {
    HcclComm comm = alone().comm, made;
    HcclCommConfig config = unset_config();
    HcclRootInfo root;
    uint32_t zero = 0;
    OK(HcclGetRootInfo(&root));
    IS_NULL(HcclGetRootInfo(NULL));
    IS_NULL(HcclCommInitRootInfo(1, NULL, 0, &made));
    IS_NULL(HcclCommInitRootInfo(2, &root, 0, NULL));
    IS_NULL(HcclCommInitRootInfoConfig(1, &root, 0, NULL, &made));
    IS_NULL(HcclCommInitClusterInfo(NULL, 0, &made));
    IS_NULL(HcclCommInitAll(1, NULL, &made));
    IS_NULL(HcclCommInitAll(1, &(int32_t){0}, NULL));
    IS_NULL(HcclCreateSubCommConfig(NULL, 1, &zero, 1, 0, &config, &made));
    IS_NULL(HcclCreateSubCommConfig(&comm, 1, NULL, 1, 0, &config, &made));
    IS_NULL(HcclCreateSubCommConfig(&comm, 1, &zero, 1, 0, &config, NULL));
    IS_NULL(HcclGetRankSize(comm, NULL));
    IS_NULL(HcclGetRankId(comm, NULL));
    IS_NULL(HcclGetCommName(comm, NULL));
    IS_NULL(HcclCommGetHandleWithName(NULL, &made));
    IS_NULL(HcclGetCommAsyncError(comm, NULL));
    IS_NULL(HcclGetConfig(HCCL_DETERMINISTIC, NULL));
    IS_NULL(HcclCommWorkingDevNicSet(comm, NULL, NULL, 1));
    IS_NULL(HcclCommSymWinRegister(comm, blank(1), 4, NULL, 1));
}

TEST(null_pointers_to_the_runtime) {
    size_t bytes;
    void *made;
    FAILS(aclrtGetDeviceCount(NULL), "null");
    FAILS(aclrtGetDevice(NULL), "null");
    FAILS(aclrtCreateContext(NULL, 0), "null");
    FAILS(aclrtGetCurrentContext(NULL), "null");
    FAILS(aclrtCreateStream(NULL), "null");
    FAILS(aclrtStreamQuery(NULL, NULL), "null");
    FAILS(aclrtCreateEvent(NULL), "null");
    FAILS(aclrtLaunchCallback(NULL, NULL, ACL_CALLBACK_BLOCK, NULL), "null");
    FAILS(aclrtMalloc(NULL, 1, ACL_MEM_MALLOC_HUGE_FIRST), "null");
    FAILS(aclrtMallocHost(NULL, 1), "null");
    FAILS(aclrtMemcpy(NULL, 1, &bytes, 1, ACL_MEMCPY_DEFAULT), "null");
    FAILS(aclrtMemcpyAsync(&bytes, 1, NULL, 1, ACL_MEMCPY_DEFAULT, NULL), "null");
    FAILS(aclrtMemset(NULL, 1, 0, 1), "null");
    FAILS(aclrtGetMemInfo(ACL_HBM_MEM, &bytes, NULL), "null");
    FAILS(aclrtReserveMemAddress(NULL, 2 << 20, 0, NULL, 0), "null");
    FAILS(aclrtMallocPhysical(&made, 2 << 20, NULL, 0), "null");
    FAILS(aclprofInit(NULL, 1), "null");
}

TEST(an_unterminated_name_is_not_read_past_its_limit) {
    char name[COMM_NAME_MAX_LENGTH];
    HcclComm found;
    memset(name, 'x', sizeof name);
    FAILS(HcclCommGetHandleWithName(before_guard_page(name, sizeof name), &found), "");
}

TEST(a_refused_rank_or_size_does_not_use_up_the_root_info) {
    HcclRootInfo root;
    HcclComm comm;
    OK(HcclGetRootInfo(&root));
    IS_WRONG(HcclCommInitRootInfo(0, &root, 0, &comm), "0");
    IS_WRONG(HcclCommInitRootInfo(2, &root, 2, &comm), "2");
    FAILS(HcclCommInitRootInfo(UINT32_MAX, &root, 0, &comm), "4294967295");
    OK(HcclCommInitRootInfo(1, &root, 0, &comm));
}

TEST(zeroed_damaged_and_used_root_info) {
    HcclRootInfo root = {{0}};
    HcclComm comm;
    IS_WRONG(HcclCommInitRootInfo(2, &root, 0, &comm), "root info");
    OK(HcclGetRootInfo(&root));
    for (size_t byte = 0; byte < 256; byte += 15) {
        HcclRootInfo damaged = root;
        damaged.internal[byte] ^= 0x10;
        IS_WRONG(HcclCommInitRootInfo(2, &damaged, 0, &comm), "root info");
    }
    OK(HcclCommInitRootInfo(1, &root, 0, &comm));
    FAILS(HcclCommInitRootInfo(2, &root, 0, &comm), "root info");
}

static void outlive_the_root(Rank *me) {
    pid_t root_process = getpid();
    OK(join(me, NULL));
    OK(HcclBroadcast(&root_process, 1, INT32, 1, me->comm, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    HcclRootInfo root = shared_root(me);
    if (me->id == 0) {
        EVENTUALLY(getpgid(root_process) < 0);
        FAILS(HcclCommInitRootInfo(2, &root, 0, &me->comm), "root info");
    }
    exit(0);
}

TEST(root_info_whose_maker_has_exited) { on_processes(2, outlive_the_root); }
