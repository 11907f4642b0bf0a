/* HcclGroupStart and HcclGroupEnd. */

#include "../harness/harness.h"

enum { LARGE = 1 << 20 };

/* Makes all ranks on this thread. */
static void join_in_a_group(Rank *ranks, uint32_t size) {
    HcclRootInfo root;
    HcclCommConfig config = unset_config();
    OK(HcclGetRootInfo(&root));
    OK(HcclGroupStart());
    for (uint32_t i = 0; i < size; i++) {
        ranks[i] = (Rank){.id = i, .size = size};
        OK(aclrtSetDevice(i));
        OK(aclrtCreateStream(&ranks[i].stream));
        OK(i % 2 ? HcclCommInitRootInfoConfig(size, &root, i, &config, &ranks[i].comm)
                 : HcclCommInitRootInfo(size, &root, i, &ranks[i].comm));
    }
    memset(&root, 0, sizeof root);
    memset(&config, 0, sizeof config);
    OK(HcclGroupEnd());
}

TEST(one_thread_makes_drives_and_destroys_all_ranks) {
    Rank ranks[4];
    int32_t *buffers[4];
    join_in_a_group(ranks, 4);
    OK(HcclGroupStart());
    for (uint32_t i = 0; i < 4; i++) {
        buffers[i] = numbers(i, LARGE);
        OK(HcclAllReduce(buffers[i], buffers[i], LARGE, INT32, SUM, ranks[i].comm,
                         ranks[i].stream));
    }
    OK(HcclGroupEnd());
    for (uint32_t i = 0; i < 4; i++) {
        OK(aclrtSynchronizeStream(ranks[i].stream));
        CHECK(has_sums(buffers[i], LARGE, 4, 0));
    }
    OK(HcclGroupStart());
    for (uint32_t i = 0; i < 4; i++) OK(HcclCommDestroy(ranks[i].comm));
    OK(HcclGroupEnd());
    for (uint32_t i = 0, size; i < 4; i++) FAILS(HcclGetRankSize(ranks[i].comm, &size), "");
}

TEST(the_end_reports_inits_that_disagree) {
    HcclRootInfo root;
    HcclComm comms[2];
    HcclCommConfig config = unset_config();
    OK(HcclGetRootInfo(&root));
    OK(HcclGroupStart());
    for (uint32_t i = 0; i < 2; i++) {
        config.hcclBufferSize = 10 + i;
        OK(aclrtSetDevice(i));
        OK(HcclCommInitRootInfoConfig(2, &root, i, &config, &comms[i]));
    }
    FAILS_WITH(HCCL_E_PARA, HcclGroupEnd(), "hcclBufferSize");
    Rank ranks[2];
    join_in_a_group(ranks, 2);
}

static void gather_what_was_scattered(Rank *me) {
    for (size_t count = 1; count <= LARGE; count *= 1024) {
        int32_t *whole = numbers(me->id, me->size * count), *part = blank(count);
        OK(HcclGroupStart());
        OK(HcclReduceScatter(whole, part, count, INT32, SUM, me->comm, me->stream));
        OK(HcclAllGather(part, whole, count, INT32, me->comm, me->stream));
        OK(HcclGroupEnd());
        OK(aclrtSynchronizeStream(me->stream));
        CHECK(has_sums(whole, me->size * count, me->size, 0));
    }
}

TEST(collectives_keep_their_order) { on_joined_processes(3, gather_what_was_scattered); }

static void exchange(Rank *me, size_t count, bool sends_first) {
    int32_t *in = numbers(me->id, me->size * count), *out = blank(me->size * count);
    OK(HcclGroupStart());
    for (uint32_t call = 0; call < 2 * me->size; call++) {
        uint32_t peer = call % me->size;
        OK((call < me->size) == sends_first
               ? HcclSend(in + peer * count, count, INT32, peer, me->comm, me->stream)
               : HcclRecv(out + peer * count, count, INT32, peer, me->comm, me->stream));
    }
    OK(HcclGroupEnd());
    OK(aclrtSynchronizeStream(me->stream));
    for (uint32_t i = 0; i < me->size; i++) {
        CHECK(has_numbers(out + i * count, count, i, me->id * count));
    }
}

static void exchange_in_every_order(Rank *me) {
    const size_t counts[] = {0, 1, 5000, LARGE};
    for (size_t i = 0; i < LENGTH(counts); i++) {
        exchange(me, counts[i], true);
        exchange(me, counts[i], false);
        exchange(me, counts[i], me->id % 2);
    }
}

TEST(processes_exchange_in_any_order) { on_joined_processes(3, exchange_in_every_order); }

TEST(threads_exchange_heap_memory_in_any_order) {
    uses_heap = true;
    on_joined_threads(2, exchange_in_every_order);
}

/* Each rank's receive can be met only by the send that its peer makes in the outer level. */
static void nest_across_communicators(Rank *me) {
    Rank other = *me;
    OK(join(&other, NULL));
    HcclComm comms[] = {me->comm, other.comm};
    uint32_t peer = 1 - me->id;
    int32_t *in = numbers(me->id, LARGE), *out = blank(LARGE);
    OK(HcclGroupStart());
    OK(HcclGroupStart());
    OK(HcclRecv(out, LARGE, INT32, peer, comms[peer], me->stream));
    OK(HcclGroupEnd());
    OK(HcclSend(in, LARGE, INT32, peer, comms[me->id], me->stream));
    OK(HcclGroupEnd());
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(has_numbers(out, LARGE, peer, 0));
}

TEST(groups_nest_and_span_communicators) { on_joined_processes(2, nest_across_communicators); }

static void end_another_s_group(Rank *me) {
    if (me->id == 0) OK(HcclGroupStart());
    meet();
    if (me->id == 1) FAILS(HcclGroupEnd(), "group");
    meet();
    if (me->id == 0) OK(HcclGroupEnd());
    FAILS(HcclGroupEnd(), "group");
    check_all_reduce(me);
}

TEST(only_the_thread_that_started_a_group_ends_it) { on_joined_threads(2, end_another_s_group); }

static void mix_kinds(Rank *me) {
    uint32_t peer = 1 - me->id;
    int32_t *in = numbers(me->id, 8), *out = blank(8);
    HcclSendRecvItem item = {HCCL_SEND, in, 8, INT32, peer};
    HcclRootInfo root = shared_root(me);
    HcclComm second;

    OK(HcclGroupStart());
    OK(HcclSend(in, 8, INT32, peer, me->comm, me->stream));
    FAILS(HcclAllReduce(in, in, 8, INT32, SUM, me->comm, me->stream), "group");
    FAILS(HcclBatchSendRecv(&item, 1, me->comm, me->stream), "group");
    FAILS(HcclCommDestroy(me->comm), "group");
    OK(HcclRecv(out, 8, INT32, peer, me->comm, me->stream));
    OK(HcclGroupEnd());
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(has_numbers(out, 8, peer, 0));

    OK(HcclGroupStart());
    OK(HcclBarrier(me->comm, me->stream));
    FAILS(HcclRecv(out, 8, INT32, peer, me->comm, me->stream), "group");
    FAILS(HcclCommInitRootInfo(2, &root, me->id, &second), "group");
    OK(HcclGroupEnd());
    OK(aclrtSynchronizeStream(me->stream));

    OK(HcclGroupStart());
    OK(HcclCommInitRootInfo(2, &root, me->id, &second));
    FAILS(HcclBarrier(me->comm, me->stream), "group");
    FAILS(HcclSend(in, 8, INT32, peer, me->comm, me->stream), "group");
    OK(HcclGroupEnd());

    OK(HcclGroupStart());
    OK(HcclGroupEnd());
    check_all_reduce(me);
    check_all_reduce(&(Rank){me->id, 2, second, me->stream});
}

TEST(mixing_kinds_is_an_error_that_harms_nothing) { on_joined_processes(2, mix_kinds); }
