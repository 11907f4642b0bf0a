/* Handles that are null, destroyed, made up or of another kind. */

#include "../harness/harness.h"

static void *const MADE_UP[] = {(void *)1, (void *)0xDEADBEEF, (void *)UINTPTR_MAX, "text"};

static void refuse_communicator(HcclComm comm, int code) {
    int32_t *in = blank(4), *out = blank(4);
    uint64_t one = 1, zero = 0;
    uint32_t id = 0;
    size_t offset;
    char name[COMM_NAME_MAX_LENGTH];
    void *made;
    HcclResult health;
    HcclCommConfig config = unset_config();
    HcclSendRecvItem item = {HCCL_SEND, in, 1, INT32, 0};
#define REFUSED(call) FAILS_WITH(code, call, "comm")
    REFUSED(HcclAllReduce(in, out, 1, INT32, SUM, comm, NULL));
    REFUSED(HcclReduce(in, out, 1, INT32, SUM, 0, comm, NULL));
    REFUSED(HcclBroadcast(in, 1, INT32, 0, comm, NULL));
    REFUSED(HcclScatter(in, out, 1, INT32, 0, comm, NULL));
    REFUSED(HcclAllGather(in, out, 1, INT32, comm, NULL));
    REFUSED(HcclAllGatherV(in, 1, out, &one, &zero, INT32, comm, NULL));
    REFUSED(HcclReduceScatter(in, out, 1, INT32, SUM, comm, NULL));
    REFUSED(HcclReduceScatterV(in, &one, &zero, out, 1, INT32, SUM, comm, NULL));
    REFUSED(HcclAlltoAll(in, 1, INT32, out, 1, INT32, comm, NULL));
    REFUSED(HcclAlltoAllV(in, &one, &zero, INT32, out, &one, &zero, INT32, comm, NULL));
    REFUSED(HcclAlltoAllVC(in, &one, INT32, out, INT32, comm, NULL));
    REFUSED(HcclBarrier(comm, NULL));
    REFUSED(HcclSend(in, 1, INT32, 0, comm, NULL));
    REFUSED(HcclRecv(out, 1, INT32, 0, comm, NULL));
    REFUSED(HcclBatchSendRecv(&item, 1, comm, NULL));
    REFUSED(HcclGetRankSize(comm, &id));
    REFUSED(HcclGetRankId(comm, &id));
    REFUSED(HcclGetCommName(comm, name));
    REFUSED(HcclGetCommAsyncError(comm, &health));
    REFUSED(HcclCreateSubCommConfig(&comm, 1, &id, 1, 0, &config, &made));
    REFUSED(HcclCommSuspend(comm));
    REFUSED(HcclCommResume(comm));
    REFUSED(HcclCommWorkingDevNicSet(comm, &id, &(bool){false}, 1));
    REFUSED(HcclCommSetMemoryRange(comm, in, 4, 0, 0));
    REFUSED(HcclCommUnsetMemoryRange(comm, in));
    REFUSED(HcclCommActivateCommMemory(comm, in, 4, 0, in, 0));
    REFUSED(HcclCommDeactivateCommMemory(comm, in));
    REFUSED(HcclCommSymWinRegister(comm, in, 4, &made, 1));
    REFUSED(HcclCommSymWinGet(comm, in, 4, &made, &offset));
    REFUSED(HcclCommRegister(comm, in, 4, &made, 0));
    REFUSED(HcclCommExchangeMem(comm, in, &id, 1));
    REFUSED(HcclCommDeregister(comm, in));
    REFUSED(HcclConfigGetInfo(comm, HCCL_CONFIG_TYPE_OP_EXPANSION_MODE, 4, out));
    REFUSED(HcclCommDestroy(comm));
}

TEST(bad_communicators) {
    Rank gone = alone();
    check_all_reduce(&gone);
    OK(HcclCommDestroy(gone.comm));
    /* It must not inherit the dead handle. */
    Rank successor = alone();
    refuse_communicator(NULL, HCCL_E_PTR);
    refuse_communicator(gone.comm, HCCL_E_PARA);
    refuse_communicator(gone.stream, HCCL_E_PARA);
    for (size_t i = 0; i < LENGTH(MADE_UP); i++) refuse_communicator(MADE_UP[i], HCCL_E_PARA);
    check_all_reduce(&successor);
}

static void refuse_stream(aclrtStream stream, HcclComm comm) {
    int32_t *word = blank(2);
    aclrtStreamStatus status;
    aclrtEvent event;
    OK(aclrtCreateEvent(&event));
    FAILS(HcclAllReduce(word, word, 1, INT32, SUM, comm, stream), "stream");
    FAILS(aclrtSynchronizeStream(stream), "stream");
    FAILS(aclrtSynchronizeStreamWithTimeout(stream, 1), "stream");
    FAILS(aclrtStreamQuery(stream, &status), "stream");
    FAILS(aclrtSetStreamFailureMode(stream, ACL_STOP_ON_FAILURE), "stream");
    FAILS(aclrtRecordEvent(event, stream), "stream");
    FAILS(aclrtResetEvent(event, stream), "stream");
    FAILS(aclrtStreamWaitEvent(stream, event), "stream");
    FAILS(aclrtMemcpyAsync(word, 4, word + 1, 4, ACL_MEMCPY_DEFAULT, stream), "stream");
    FAILS(aclrtMemsetAsync(word, 4, 0, 4, stream), "stream");
    FAILS(aclrtLaunchCallback(free, NULL, ACL_CALLBACK_BLOCK, stream), "stream");
    FAILS(aclrtSubscribeReport(pthread_self(), stream), "stream");
    FAILS(aclrtDestroyStreamForce(stream), "stream");
    FAILS(aclrtDestroyStream(stream), "stream");
}

TEST(bad_streams) {
    Rank me = alone();
    check_all_reduce(&me);
    aclrtStream gone = me.stream;
    OK(aclrtDestroyStream(gone));
    OK(aclrtCreateStream(&me.stream));
    refuse_stream(gone, me.comm);
    refuse_stream(me.comm, me.comm);
    for (size_t i = 0; i < LENGTH(MADE_UP); i++) refuse_stream(MADE_UP[i], me.comm);
    FAILS(aclrtDestroyStream(NULL), "stream");
    check_all_reduce(&me);
}

static void refuse_as_anything_else(void *handle) {
    aclrtEventRecordedStatus recorded;
    aclrtEventWaitStatus awaited;
    float elapsed;
    FAILS(aclrtRecordEvent(handle, NULL), "");
    FAILS(aclrtResetEvent(handle, NULL), "");
    FAILS(aclrtStreamWaitEvent(NULL, handle), "");
    FAILS(aclrtSynchronizeEvent(handle), "");
    FAILS(aclrtQueryEventStatus(handle, &recorded), "");
    FAILS(aclrtQueryEventWaitStatus(handle, &awaited), "");
    FAILS(aclrtEventElapsedTime(&elapsed, handle, handle), "");
    FAILS(aclrtDestroyEvent(handle), "");
    FAILS(aclrtSetCurrentContext(handle), "");
    FAILS(aclrtDestroyContext(handle), "");
    FAILS(aclrtFreePhysical(handle), "");
    FAILS(HcclCommSymWinDeregister(handle), "");
    FAILS(HcclSymWinGetPeerPointer(handle, 0, 0, &(void *){NULL}), "");
    FAILS(aclprofStart(handle), "");
    FAILS(aclprofStop(handle), "");
    FAILS(aclprofDestroyConfig(handle), "");
    FAILS(aclprofGetStepTimestamp(handle, ACL_STEP_START, NULL), "");
}

TEST(bad_handles_of_other_kinds) {
    aclrtEvent gone;
    OK(aclrtCreateEvent(&gone));
    OK(aclrtDestroyEvent(gone));
    refuse_as_anything_else(NULL);
    refuse_as_anything_else(gone);
    refuse_as_anything_else(alone().stream);
    for (size_t i = 0; i < LENGTH(MADE_UP); i++) refuse_as_anything_else(MADE_UP[i]);
}
