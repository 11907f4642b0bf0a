/* Ranks that are late, gone or in another call, and what streams do about it. */

#include "../harness/harness.h"

static HcclResult all_reduce(const Rank *me, size_t count) {
    int32_t *buffer = numbers(me->id, count);
    return HcclAllReduce(buffer, buffer, count, INT32, SUM, me->comm, me->stream);
}

static HcclResult health(const Rank *me) {
    HcclResult found = HCCL_E_RESERVED;
    OK(HcclGetCommAsyncError(me->comm, &found));
    return found;
}

TEST(joining_times_out_after_a_second) {
    HcclRootInfo root;
    HcclComm comm;
    OK(setenv("HCCL_CONNECT_TIMEOUT", "1", 1));
    OK(HcclGetRootInfo(&root));
    FAILS_WITH(HCCL_E_TIMEOUT, HcclCommInitRootInfo(2, &root, 0, &comm), "rank 1");
}

static void wait_for_an_idle_rank(Rank *me) {
    if (me->id == 0) {
        OK(all_reduce(me, 8));
        FAILS(aclrtSynchronizeStream(me->stream), "rank 1");
        EQUAL(health(me), HCCL_E_TIMEOUT);
    }
    meet();
}

TEST(a_call_times_out_after_a_second) {
    OK(setenv("HCCL_EXEC_TIMEOUT", "1", 1));
    on_joined_processes(2, wait_for_an_idle_rank);
}

static void time_out_by_config(Rank *me) {
    HcclCommConfig config = unset_config();
    config.hcclExecTimeOut = 1;
    OK(join(me, &config));
    wait_for_an_idle_rank(me);
}

TEST(the_timeout_field_beats_never) {
    OK(setenv("HCCL_EXEC_TIMEOUT", "0", 1));
    on_processes(2, time_out_by_config);
}

static void differ_in_count(Rank *me) {
    FAILS(or_synchronize(all_reduce(me, 100 + me->id), me->stream), "101");
    CHECK(health(me) != HCCL_SUCCESS);
    meet();
}

TEST(different_counts_fail_on_both_ranks) { on_joined_processes(2, differ_in_count); }

static void lose_a_rank(Rank *me) {
    OK(join(me, NULL));
    if (me->id == 0) OK(all_reduce(me, 8));
    meet();
    if (me->id == 1) _exit(0);
    FAILS(aclrtSynchronizeStream(me->stream), "rank 1");
    EQUAL(health(me), HCCL_E_REMOTE);
    OK(HcclCommDestroy(me->comm));
    exit(0);
}

TEST(a_rank_that_exits_is_named) { on_processes(2, lose_a_rank); }

static void *destroy(void *comm) {
    OK(HcclCommDestroy(comm));
    return NULL;
}

static void destroy_under_a_call(Rank *me) {
    OK(join(me, NULL));
    if (me->id == 1) return;
    pthread_t other;
    OK(all_reduce(me, 8));
    OK(pthread_create(&other, NULL, destroy, me->comm));
    FAILS(aclrtSynchronizeStream(me->stream), "");
    OK(pthread_join(other, NULL));
}

TEST(destroying_from_another_thread_ends_a_stuck_call) { on_processes(2, destroy_under_a_call); }

static void fail_in_each_mode(Rank *me) {
    OK(join(me, NULL));
    int32_t *after = blank(1);
    if (me->id == 1) OK(aclrtSetStreamFailureMode(me->stream, ACL_STOP_ON_FAILURE));
    aclrtEvent gate = hold(me->stream);
    OK(all_reduce(me, 100 + me->id));
    OK(aclrtMemsetAsync(after, 4, 0, 4, me->stream));
    meet();
    release(gate);
    FAILS(aclrtSynchronizeStream(me->stream), "101");
    EQUAL(is_blank(after, 1), me->id == 1);
    /* A halted stream returns its failure again, but has printed it already. */
    EQUAL(aclrtMemsetAsync(after, 4, 0, 4, me->stream) != ACL_SUCCESS, me->id == 1);
}

TEST(only_a_stream_in_stop_mode_halts) { on_processes(2, fail_in_each_mode); }

/* No call has met the cause, so it is the poll that prints it, and only the first time. */
static void poll_until_failed(const Rank *me) {
    EVENTUALLY(health(me) != HCCL_SUCCESS);
    FAILS_WITH(HCCL_E_REMOTE, health(me), "rank 0");
}

static void force_a_stream_away(Rank *me) {
    if (me->id == 0) {
        OK(all_reduce(me, 8));
        OK(aclrtDestroyStreamForce(me->stream));
        OK(aclrtCreateStream(&me->stream));
    }
    poll_until_failed(me);
    meet();
}

TEST(forcing_a_stream_away_does_not_wait) { on_joined_processes(2, force_a_stream_away); }
