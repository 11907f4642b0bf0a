/* HCOMM's functions. The Rust suite tests what tasks do; this, that every argument gets there. */

#include <hccl/hccl_rank_graph.h>

#include "../harness/harness.h"

#define ENGINE COMM_ENGINE_CPU_TS
#define I32 HCOMM_DATA_TYPE_INT32

enum { COUNT = 100000, BYTES = COUNT * sizeof(int32_t) };

typedef struct {
    ThreadHandle thread;
    ChannelHandle channel;
    int32_t *own, *theirs;
    uint64_t room;
} Ends;

static HcclChannelDesc describe(uint32_t peer, uint32_t notifies) {
    HcclChannelDesc wanted;
    OK(HcclChannelDescInit(&wanted, 1));
    wanted.remoteRank = peer;
    wanted.notifyNum = notifies;
    return wanted;
}

/* For two ranks, which hint at different protocols. */
static Ends connect_pair(Rank *me) {
    Ends ends;
    uint64_t room;
    HcclChannelDesc wanted = describe(1 - me->id, 2);
    wanted.channelProtocol = me->id ? COMM_PROTOCOL_ROCE : COMM_PROTOCOL_UB_MEM;
    OK(HcclChannelAcquire(me->comm, ENGINE, &wanted, 1, &ends.channel));
    OK(HcclThreadAcquireWithStream(me->comm, ENGINE, me->stream, 1, &ends.thread));
    OK(HcclGetHcclBuffer(me->comm, (void **)&ends.own, &ends.room));
    OK(HcclChannelGetHcclBuffer(me->comm, ends.channel, (void **)&ends.theirs, &room));
    CHECK(room == 200 << 20 && ends.room == room);
    return ends;
}

static void swap_notifies(Ends ends) {
    OK(HcommChannelNotifyRecordOnThread(ends.thread, ends.channel, 0));
    OK(HcommChannelNotifyWaitOnThread(ends.thread, ends.channel, 0, 0));
}

static void on_both_links(Body *body) {
    on_joined_processes(2, body);
    OK(setenv("HCCL_LINK", "tcp", 1));
    on_joined_processes(2, body);
}

static void transfer_in_every_way(Rank *me) {
    Ends ends = connect_pair(me);
    ThreadHandle thread = ends.thread, helper;
    int32_t *mine = numbers(me->id, COUNT), *read = blank(COUNT), *written = blank(COUNT);
    int32_t *sums[3] = {numbers(me->id, COUNT), numbers(me->id, COUNT), blank(COUNT)};
    OK(HcclThreadAcquire(me->comm, COMM_ENGINE_CPU, 1, 3, &helper));

    OK(HcommBatchModeStart(NULL));
    OK(HcommLocalCopyOnThread(thread, ends.own, mine, BYTES));
    OK(HcommWriteOnThread(thread, ends.channel, ends.theirs + COUNT, mine, BYTES));
    swap_notifies(ends);
    OK(HcommThreadNotifyRecordOnThread(thread, helper, 2));
    OK(HcommThreadNotifyWaitOnThread(helper, 2, 0));
    OK(HcommReadOnThread(helper, ends.channel, read, ends.theirs, BYTES));
    OK(HcommReadReduceOnThread(helper, ends.channel, sums[0], ends.theirs, COUNT, I32,
                               HCOMM_REDUCE_SUM));
    OK(HcommThreadNotifyRecordOnThread(helper, thread, 0));
    OK(HcommLocalCopyOnThread(thread, written, ends.own + COUNT, BYTES));
    OK(HcommLocalReduceOnThread(thread, sums[1], written, COUNT, I32, HCOMM_REDUCE_SUM));
    OK(HcommThreadNotifyWaitOnThread(thread, 0, 0));
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(is_blank(read, COUNT) && is_blank(written, COUNT));
    OK(HcommBatchModeEnd(""));

    swap_notifies(ends);
    OK(HcommWriteReduceOnThread(thread, ends.channel, ends.theirs, mine, 7, I32, HCOMM_REDUCE_SUM));
    OK(HcommWriteReduceWithNotifyOnThread(thread, ends.channel, ends.theirs + 7, mine + 7,
                                          COUNT - 7, I32, HCOMM_REDUCE_SUM, 1));
    OK(HcommChannelNotifyWaitOnThread(thread, ends.channel, 1, 0));
    OK(aclrtMemcpyAsync(sums[2], BYTES, ends.own, BYTES, ACL_MEMCPY_DEVICE_TO_DEVICE, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(has_numbers(read, COUNT, 1 - me->id, 0) && is_blank(read + COUNT, 1));
    CHECK(has_numbers(written, COUNT, 1 - me->id, 0));
    for (size_t i = 0; i < LENGTH(sums); i++) CHECK(has_sums(sums[i], COUNT, 2, 0));
}

TEST(every_transfer_works_on_both_links) { on_both_links(transfer_in_every_way); }

static void replay_a_read(Rank *me) {
    Ends ends = connect_pair(me);
    ThreadHandle helper;
    aclmdlRI graph;
    int32_t *mine = blank(COUNT), *read = blank(COUNT);
    OK(HcclThreadAcquire(me->comm, ENGINE, 1, 1, &helper));
    OK(aclmdlRICaptureBegin(me->stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
    OK(HcommLocalCopyOnThread(ends.thread, ends.own, mine, BYTES));
    swap_notifies(ends);
    OK(HcommThreadNotifyWaitOnThread(helper, 0, 0));
    OK(HcommThreadNotifyRecordOnThread(ends.thread, helper, 0));
    OK(HcommReadOnThread(helper, ends.channel, read, ends.theirs, BYTES));
    OK(HcommThreadNotifyRecordOnThread(helper, ends.thread, 0));
    OK(HcommThreadNotifyWaitOnThread(ends.thread, 0, 0));
    swap_notifies(ends);
    OK(HcclAllReduce(read, read, COUNT, INT32, SUM, me->comm, me->stream));
    OK(aclmdlRICaptureEnd(me->stream, &graph));
    for (size_t first = 0; first < 3; first++) {
        for (size_t i = 0; i < COUNT; i++) mine[i] = number(me->id, first + i);
        OK(aclmdlRIExecuteAsync(graph, me->stream));
        OK(aclrtSynchronizeStream(me->stream));
        CHECK(has_sums(read, COUNT, 2, first));
    }
}

TEST(an_operator_is_captured_with_its_threads) { on_both_links(replay_a_read); }

static void ask_for_the_graph(Rank *me) {
    bool is_spread = getenv("HCCL_LINK") != NULL;
    uint32_t *layers, *list, layer_count, count, top = is_spread;
    CommTopo shape;
    CommLink *links;
    OK(HcclRankGraphGetLayers(me->comm, &layers, &layer_count));
    OK(HcclRankGraphGetRanksByLayer(me->comm, 0, &list, &count));
    CHECK(is_spread ? count == 1 && list[0] == me->id : count == 2 && list[0] == 0 && list[1] == 1);
    OK(HcclRankGraphGetInstSizeListByLayer(me->comm, 0, &list, &count));
    CHECK(count == 1 + top && list[0] == 2 - top && list[top] == 2 - top);
    OK(HcclRankGraphGetTopoInstsByLayer(me->comm, 0, &list, &count));
    CHECK(count == 1 && list[0] == top * me->id);
    OK(HcclRankGraphGetRankSizeByLayer(me->comm, top, &count));
    EQUAL(count, 2);
    OK(HcclRankGraphGetTopoTypeByLayer(me->comm, top, &shape));
    EQUAL(shape, is_spread ? COMM_TOPO_CLOS : COMM_TOPO_1DMESH);
    OK(HcclRankGraphGetLinks(me->comm, 0, 0, is_spread, &links, &count));
    EQUAL(count, 0);
    OK(HcclRankGraphGetLinks(me->comm, top, 0, 1, &links, &count));
    CHECK(count == 1 && links->header.size == sizeof *links && links->linkAttr.hop == 1);
    EQUAL(links->linkAttr.linkProtocol, is_spread ? COMM_PROTOCOL_ROCE : COMM_PROTOCOL_HCCS);
    EndpointDesc far = links->dstEndpointDesc;
    CHECK(far.commAddr.type == COMM_ADDR_TYPE_ID && far.commAddr.id == 1);
    CHECK(far.loc.device.serverIdx == top && far.loc.device.devPhyId == 1 - top);
    CHECK(links->srcEndpointDesc.commAddr.id == 0 && layer_count == 1 + top && layers[top] == top);

    FAILS(HcclRankGraphGetRanksByLayer(me->comm, 2, &list, &count), "netLayer is 2");
    FAILS(HcclRankGraphGetLinks(me->comm, 0, 0, 2, &links, &count), "dstRank is 2");
    FAILS_WITH(HCCL_E_PTR, HcclRankGraphGetLayers(me->comm, NULL, &count), "is null");
}

TEST(the_rank_graph_shows_servers_and_links) { on_both_links(ask_for_the_graph); }

static void acquire_again(Rank *me) {
    HcclChannelDesc wanted[3];
    ChannelHandle first, channels[3];
    ThreadHandle thread, again;
    for (int i = 0; i < 3; i++) wanted[i] = describe(1 - me->id, i);
    CHECK(wanted->header.size == sizeof *wanted && wanted->roceAttr.retryInterval == 20);
    CHECK(wanted->roceAttr.tc == 132 && wanted->roceAttr.sl == 4);
    wanted[1].channelProtocol = COMM_PROTOCOL_PCIE;
    OK(HcclChannelAcquire(me->comm, ENGINE, wanted, 1, &first));
    OK(HcclThreadAcquireWithStream(me->comm, ENGINE, me->stream, 0, &thread));
    FAILS_WITH(HCCL_E_PARA, HcommChannelNotifyRecordOnThread(thread, first, 0), "notifyNum was 0");
    FAILS_WITH(HCCL_E_PARA, HcommThreadNotifyWaitOnThread(thread, 0, 0), "notifyIdx is 0");

    OK(HcclChannelAcquire(me->comm, ENGINE, wanted, 3, channels));
    OK(HcclThreadAcquireWithStream(me->comm, ENGINE, me->stream, 1, &again));
    CHECK(channels[0] == first && channels[1] != first && channels[2] == first && again == thread);
    /* A channel that exists waits for nobody. */
    if (me->id == 0) OK(HcclChannelAcquire(me->comm, ENGINE, wanted, 3, channels));
    OK(HcommThreadNotifyRecordOnThread(thread, thread, 0));
    OK(HcommThreadNotifyWaitOnThread(thread, 0, 0));
    swap_notifies((Ends){.thread = thread, .channel = first});
    OK(aclrtSynchronizeStream(me->stream));
}

TEST(threads_and_channels_are_reused) { on_joined_threads(2, acquire_again); }

static void make_bad_calls(Rank *me) {
    Ends ends = connect_pair(me);
    ThreadHandle thread = ends.thread, spare;
    ChannelHandle channel = ends.channel;
    char *end = (char *)ends.theirs + ends.room;
    int32_t *data = blank(2);
    for (CommEngine engine = COMM_ENGINE_AICPU; engine <= COMM_ENGINE_CCU; engine++) {
        FAILS_WITH(HCCL_E_NOT_SUPPORT, HcclThreadAcquire(me->comm, engine, 1, 0, &spare), "Ascend");
    }
    FAILS(HcclThreadAcquireWithStream(me->comm, COMM_ENGINE_RESERVED, NULL, 0, &spare),
          "CommEngine");
    FAILS(HcclThreadAcquire(me->comm, ENGINE, 1025, 0, &spare), "threadNum is 1025");
    FAILS(HcclThreadAcquire(me->comm, ENGINE, 1, 65, &spare), "at most 64");

    HcclChannelDesc wanted = describe(2, 0);
    FAILS(HcclChannelAcquire(me->comm, COMM_ENGINE_AIV, &wanted, 1, &spare), "COMM_ENGINE_AIV");
    FAILS(HcclChannelAcquire(me->comm, ENGINE, &wanted, 0, &spare), "channelNum is 0");
    FAILS(HcclChannelAcquire(me->comm, ENGINE, &wanted, 1, &spare), "peer is 2");
    wanted.memHandleNum = 1;
    FAILS(HcclChannelAcquire(me->comm, ENGINE, &wanted, 1, &spare), "only registered memory");
    wanted.channelProtocol = 7;
    FAILS(HcclChannelAcquire(me->comm, ENGINE, &wanted, 1, &spare), "CommProtocol");

    FAILS_WITH(HCCL_E_PARA, HcommWriteOnThread(thread, channel, end - 7, data, 8), "not within");
    FAILS_WITH(HCCL_E_PARA, HcommWriteOnThread(thread, channel, data, ends.own, 8), "not within");
    FAILS_WITH(HCCL_E_PARA, HcommReadOnThread(thread, channel, data, end, 1), "not within rank");
    FAILS(HcommReadReduceOnThread(thread, channel, data, ends.theirs, 1ull << 62, I32, 0),
          "too large");
    FAILS(HcommWriteReduceWithNotifyOnThread(thread, channel, ends.theirs, data, 1, I32, 0, 2),
          "remoteNotifyIdx is 2");
    FAILS(HcommLocalReduceOnThread(thread, data, data, 1, I32, HCOMM_REDUCE_RESERVED), "op is 255");
    FAILS_WITH(HCCL_E_PTR, HcommLocalCopyOnThread(thread, NULL, data, 4), "is null");
    FAILS_WITH(HCCL_E_PARA, HcommLocalCopyOnThread(channel, data, data, 4), "is no thread");
    FAILS(HcommBatchModeEnd(NULL), "no batch to end");
    OK(HcommBatchModeStart("one"));
    FAILS(HcommBatchModeEnd("other"), "the open batch is \"one\"");
    OK(HcommBatchModeEnd("one"));
    check_all_reduce(me);
    EQUAL(ends.own[0], 0);
}

TEST(bad_calls_of_hcomm_are_refused_and_change_nothing) { on_both_links(make_bad_calls); }

static void wait_in_vain(Rank *me) {
    Ends ends = connect_pair(me);
    if (me->id == 0) {
        OK(HcommChannelNotifyWaitOnThread(ends.thread, ends.channel, 1, 300));
        FAILS(aclrtSynchronizeStream(me->stream), "for rank 1, which is alive but late");
    }
    meet();
}

TEST(a_wait_for_a_notify_times_out_in_milliseconds) { on_both_links(wait_in_vain); }

TEST(contexts_are_kept_by_tag_and_engine) {
    Rank me = alone();
    char tag[257] = {0}, *context;
    void *found;
    uint64_t size;
    memset(tag, 'x', 256);
    FAILS(HcclEngineCtxCreate(me.comm, tag, ENGINE, 4, &found), "ctxTag");
    EQUAL(HcclEngineCtxGet(me.comm, tag + 1, ENGINE, &found, &size), HCCL_E_NOT_FOUND);
    OK(HcclEngineCtxCreate(me.comm, tag + 1, ENGINE, 4, (void **)&context));
    FAILS(HcclEngineCtxCreate(me.comm, tag + 1, ENGINE, 4, &found), "exists already");
    OK(HcclEngineCtxCopy(me.comm, ENGINE, tag + 1, "ab", 2, 1));
    FAILS(HcclEngineCtxCopy(me.comm, ENGINE, tag + 1, "ab", 2, 3), "has 4 bytes");
    FAILS(HcclEngineCtxCopy(me.comm, ENGINE, tag + 1, "ab", 2, UINT64_MAX), "has 4 bytes");
    FAILS_WITH(HCCL_E_NOT_FOUND, HcclEngineCtxCopy(me.comm, COMM_ENGINE_CPU, tag + 1, "ab", 2, 0),
               "create it first");
    OK(HcclEngineCtxGet(me.comm, tag + 1, ENGINE, &found, &size));
    CHECK(found == context && size == 4 && memcmp(context, "\0ab", 4) == 0);
}

TEST(destroying_ends_the_waits_and_the_handles_of_threads) {
    Rank me = alone();
    ThreadHandle threads[2];
    OK(HcclThreadAcquire(me.comm, ENGINE, 2, 1, threads));
    OK(HcommThreadNotifyWaitOnThread(threads[1], 0, 0));
    OK(HcclCommDestroy(me.comm));
    FAILS_WITH(HCCL_E_PARA, HcommThreadNotifyWaitOnThread(threads[0], 0, 0), "destroyed");
}

static atomic_bool has_acquired;

static void *acquire_by_name(void *name) {
    FAILS(HcommReleaseComm(name), "does not hold");
    OK(HcommAcquireComm(name));
    has_acquired = true;
    OK(HcommReleaseComm(name));
    return NULL;
}

TEST(one_thread_at_a_time_holds_a_communicator) {
    char name[COMM_NAME_MAX_LENGTH];
    pthread_t other;
    OK(HcclGetCommName(alone().comm, name));
    FAILS_WITH(HCCL_E_NOT_FOUND, HcommAcquireComm("nobody"), "no live communicator");
    OK(HcommAcquireComm(name));
    FAILS(HcommAcquireComm(name), "already");
    OK(pthread_create(&other, NULL, acquire_by_name, name));
    usleep(50000);
    CHECK(!has_acquired);
    OK(HcommReleaseComm(name));
    OK(pthread_join(other, NULL));
    CHECK(has_acquired);
}
