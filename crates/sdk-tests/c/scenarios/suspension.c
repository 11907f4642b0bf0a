/* Dropping queued work, halting contexts, and going on with the same handles. */

#include <hccl/hccl_rank_graph.h>

#include "../harness/harness.h"

#define ABORTED ACL_ERROR_RT_STREAM_ABORT
#define READY HCCL_COMM_STATUS_READY
#define SUSPENDING HCCL_COMM_STATUS_SUSPENDING

/* In a cell, lent or staged, and of many chunks and more than a network link's credit. */
static const size_t COUNTS[] = {8, 5000, 4 << 20};

static HcclCommStatus status_of(HcclComm comm) {
    char name[COMM_NAME_MAX_LENGTH];
    HcclCommStatus status = HCCL_COMM_STATUS_RESERVED;
    OK(HcclGetCommName(comm, name));
    OK(HcclCommGetStatus(name, &status));
    return status;
}

static HcclResult all_reduce(const Rank *me, int32_t *buffer, size_t count) {
    return HcclAllReduce(buffer, buffer, count, INT32, SUM, me->comm, me->stream);
}

/* Gives the stream's calls time to get as far as they can. */
static void expect_stuck(aclrtStream stream) {
    EQUAL(aclrtSynchronizeStreamWithTimeout(stream, 20), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
}

/* The dropped calls are the communicator's first, and have the shapes of those that follow. So each
 * message that is left of them would match, and bring wrong numbers. */
static void interrupt(Rank *me, size_t count, int way) {
    int32_t *stale = numbers(9, count), *sums = numbers(me->id, count), *got = blank(8);
    aclrtStream second;
    OK(aclrtCreateStream(&second));
    if (me->id == 1) OK(HcclSend(stale, 8, INT32, 0, me->comm, second));
    if (me->id != 0) {
        OK(all_reduce(me, stale, count));
        OK(HcclBarrier(me->comm, me->stream));
        expect_stuck(me->stream);
    }
    meet();
    if (way != 1) OK(HcclCommSuspend(me->comm));
    if (way != 0) OK(aclrtDeviceTaskAbort(me->id, 0));
    EQUAL(status_of(me->comm), SUSPENDING);
    FAILS_QUIETLY(HCCL_E_SUSPENDING, all_reduce(me, stale, count), "HcclCommResume");
    OK(HcclCommResume(me->comm));
    EQUAL(status_of(me->comm), READY);

    OK(all_reduce(me, sums, count));
    if (me->id == 1) OK(HcclSend(numbers(1, 8), 8, INT32, 0, me->comm, me->stream));
    if (me->id == 0) OK(HcclRecv(got, 8, INT32, 1, me->comm, me->stream));
    OK(aclrtSynchronizeDevice());
    CHECK(has_sums(sums, count, me->size, 0) && (me->id != 0 || has_numbers(got, 8, 1, 0)));
    OK(aclrtDestroyStream(second));
    OK(aclrtFree(stale));
    OK(aclrtFree(sums));
    meet();
    OK(HcclCommResume(me->comm));
}

static void interrupt_in_every_way(Rank *me) {
    OK(aclrtSetStreamFailureMode(me->stream, me->id % 2));
    for (size_t i = 0; i < LENGTH(COUNTS); i++) {
        for (int way = 0; way < 3; way++) interrupt(me, COUNTS[i], way);
    }
}

TEST_ON_SERVERS_TOO(processes_resume_after_a_half_done_call) {
    print_no_errors();
    on_joined_processes(3, interrupt_in_every_way);
}

TEST(threads_resume_after_a_half_done_call) {
    print_no_errors();
    on_joined_threads(3, interrupt_in_every_way);
}

static void *abort_soon(void *rank) {
    usleep(random() % 5000);
    OK(aclrtDeviceTaskAbort(((Rank *)rank)->id, 0));
    return NULL;
}

/* Each call has other numbers, and one that succeeds has the right ones. */
static void abort_at_random(Rank *me) {
    int32_t *own = numbers(me->id, 300000 + 1000), *sums = blank(300000);
    srandom(getpid());
    for (int round = 0; round < 20; round++) {
        const size_t count = round % 2 ? 300000 : 100;
        pthread_t watchdog;
        for (int call = 0;; call++) {
            const size_t first = (50 * round + call) % 1000;
            int code = HcclAllReduce(own + first, sums, count, INT32, SUM, me->comm, me->stream);
            code = or_synchronize(code, me->stream);
            if (call > 0 && (code == HCCL_E_SUSPENDING || code == ABORTED)) break;
            OK(code);
            CHECK(has_sums(sums, count, me->size, first));
            if (call > 0) continue;
            meet();
            OK(pthread_create(&watchdog, NULL, abort_soon, me));
        }
        OK(pthread_join(watchdog, NULL));
        OK(HcclCommResume(me->comm));
    }
}

TEST_ON_SERVERS_TOO(another_thread_aborts_calls_at_any_moment) {
    print_no_errors();
    on_joined_processes(3, abort_at_random);
}

TEST(resuming_hides_no_other_failure) {
    print_no_errors();
    Rank me = alone(), other = alone();
    OK(HcclRecv(blank(1), 1, INT32, 0, me.comm, me.stream));
    OK(HcclRecv(blank(1), 1, INT32, 0, other.comm, me.stream));
    OK(HcclRsCommAbort(other.comm));
    OK(HcclCommSuspend(me.comm));
    EVENTUALLY(is_idle(me.stream));
    OK(HcclCommResume(me.comm));
    FAILS_QUIETLY(ACL_ERROR_RT_INTERNAL_ERROR, aclrtSynchronizeStream(me.stream), "aborted the");
    check_all_reduce(&me);
}

TEST(calls_that_a_resume_drops_leave_no_earlier_failure_behind) {
    print_no_errors();
    Rank me = alone();
    int32_t *data = blank(8);
    aclmdlRI graph;
    OK(aclrtSetStreamFailureMode(me.stream, ACL_STOP_ON_FAILURE));
    OK(aclmdlRICaptureBegin(me.stream, ACL_MODEL_RI_CAPTURE_MODE_RELAXED));
    OK(all_reduce(&me, data, 8));
    OK(aclmdlRICaptureEnd(me.stream, &graph));
    aclrtEvent gate = hold(me.stream);
    OK(HcclRecv(data, 1, INT32, 0, me.comm, me.stream));
    OK(aclmdlRIExecuteAsync(graph, me.stream));
    OK(HcclRsCommAbort(me.comm));
    OK(HcclCommResume(me.comm));
    OK(all_reduce(&me, data, 8));
    release(gate);
    OK(aclrtSynchronizeStream(me.stream));
    check_all_reduce(&me);
}

TEST(a_suspensions_halt_suspends_all_communicators_of_a_group) {
    print_no_errors();
    Rank failing = alone(), ranks[] = {alone(), alone()};
    aclrtStream stream = ranks[0].stream;
    OK(aclrtSetStreamFailureMode(failing.stream, ACL_STOP_ON_FAILURE));
    int32_t *got = blank(2);
    hold(stream);
    OK(HcclGroupStart());
    for (size_t i = 0; i < LENGTH(ranks); i++) {
        OK(HcclSend(numbers(1, 1), 1, INT32, 0, ranks[i].comm, stream));
        OK(HcclRecv(got + i, 1, INT32, 0, ranks[i].comm, stream));
    }
    OK(HcclGroupEnd());
    OK(HcclRecv(blank(1), 1, INT32, 0, failing.comm, failing.stream));
    OK(HcclCommSuspend(failing.comm));
    EQUAL(aclrtSynchronizeStream(failing.stream), ABORTED);
    EQUAL(aclrtSynchronizeStream(stream), ABORTED);
    for (size_t i = 0; i < LENGTH(ranks); i++) EQUAL(status_of(ranks[i].comm), SUSPENDING);
    CHECK(is_blank(got, 2));
}

static void resume(Rank *me) {
    meet();
    OK(HcclCommResume(me->comm));
    check_all_reduce(me);
    meet();
}

static void stop_one_rank(Rank *me) {
    HcclComm child;
    OK(HcclCreateSubCommConfig(&me->comm, 2, (uint32_t[]){0, 1}, 1, me->id, NULL, &child));
    /* A rank that drops a call tells the others. */
    if (me->id == 0) {
        OK(all_reduce(me, blank(8), 8));
        OK(aclrtStreamAbort(me->stream));
        FAILS_QUIETLY(ABORTED, aclrtSynchronizeStream(me->stream), "aborted");
    }
    EVENTUALLY(status_of(me->comm) == SUSPENDING);
    check_all_reduce(&(Rank){me->id, me->size, child, me->stream});
    resume(me);

    /* An idle one tells those that wait for it. */
    if (me->id == 0) OK(HcclCommSuspend(me->comm));
    meet();
    if (me->id == 1) {
        EQUAL(status_of(me->comm), READY);
        OK(all_reduce(me, blank(8), 8));
        FAILS_QUIETLY(ABORTED, aclrtSynchronizeStream(me->stream), "rank 0 suspended");
    }
    resume(me);

    int code = or_synchronize(all_reduce(me, blank(9), 8 + me->id), me->stream);
    FAILS_QUIETLY(ANY_CODE, code, "count");
    EQUAL(status_of(me->comm), HCCL_COMM_STATUS_INVALID);
    resume(me);

    HcclCommStatus status = READY;
    FAILS_QUIETLY(HCCL_E_NOT_FOUND, HcclCommGetStatus("nobody", &status), "nobody");
    EQUAL(status, HCCL_COMM_STATUS_INVALID);
}

TEST_ON_SERVERS_TOO(all_ranks_learn_of_one_that_stops) {
    print_no_errors();
    on_joined_processes(2, stop_one_rank);
}

static void keep_graphs_and_channels(Rank *me) {
    enum { COUNT = 1000, BYTES = 4 * COUNT };
    int32_t *sums = blank(COUNT), *read = blank(COUNT), *own, *theirs;
    HcclChannelDesc wanted;
    ChannelHandle channel;
    ThreadHandle thread;
    aclmdlRI graph;
    uint64_t room;
    OK(HcclChannelDescInit(&wanted, 1));
    wanted.remoteRank = 1 - me->id;
    wanted.notifyNum = 1;
    OK(HcclChannelAcquire(me->comm, COMM_ENGINE_CPU_TS, &wanted, 1, &channel));
    OK(HcclThreadAcquireWithStream(me->comm, COMM_ENGINE_CPU_TS, me->stream, 1, &thread));
    OK(HcclGetHcclBuffer(me->comm, (void **)&own, &room));
    OK(HcclChannelGetHcclBuffer(me->comm, channel, (void **)&theirs, &room));
    OK(aclmdlRICaptureBegin(me->stream, ACL_MODEL_RI_CAPTURE_MODE_RELAXED));
    OK(HcommLocalCopyOnThread(thread, own, sums, BYTES));
    OK(HcommChannelNotifyRecordOnThread(thread, channel, 0));
    OK(HcommChannelNotifyWaitOnThread(thread, channel, 0, 0));
    OK(HcommReadOnThread(thread, channel, read, theirs, BYTES));
    OK(all_reduce(me, sums, COUNT));
    OK(aclmdlRICaptureEnd(me->stream, &graph));

    /* The first round cuts the graph's compiling short. */
    for (size_t round = 0; round < 3; round++) {
        if (me->id == round % 2) {
            OK(HcommChannelNotifyRecordOnThread(thread, channel, 0));
            OK(HcommThreadNotifyRecordOnThread(thread, thread, 0));
            for (int i = 0; i < 3; i++) OK(aclmdlRIExecuteAsync(graph, me->stream));
            expect_stuck(me->stream);
        }
        meet();
        OK(round == 2 ? aclrtDeviceTaskAbort(me->id, 0) : (int)HcclCommSuspend(me->comm));
        meet();
        OK(HcclCommResume(me->comm));
        for (size_t i = 0; i < COUNT; i++) sums[i] = number(me->id, round + i);
        OK(aclmdlRIExecuteAsync(graph, me->stream));
        OK(aclrtSynchronizeStream(me->stream));
        CHECK(has_sums(sums, COUNT, 2, round) && has_numbers(read, COUNT, 1 - me->id, round));
        meet();
    }

    /* No record is left over. */
    if (me->id == 0) OK(HcommThreadNotifyWaitOnThread(thread, 0, 0));
    if (me->id == 1) OK(HcommChannelNotifyWaitOnThread(thread, channel, 0, 0));
    expect_stuck(me->stream);
    meet();
    OK(aclrtStreamAbort(me->stream));
}

TEST_ON_SERVERS_TOO(graphs_and_channels_outlast_a_suspension) {
    print_no_errors();
    on_joined_processes(2, keep_graphs_and_channels);
}

static void *await_abort(void *stream) {
    FAILS_QUIETLY(ABORTED, aclrtSynchronizeStream(stream), "aborted");
    return NULL;
}

static void never(void *unused) { CHECK(unused && !"a dropped callback runs"); }

TEST(an_aborted_stream_drops_its_work_and_takes_more) {
    print_no_errors();
    aclrtStream stream, follower;
    aclrtEvent event;
    pthread_t waiter;
    int32_t *data = blank(2);
    OK(aclrtCreateStream(&stream));
    OK(aclrtCreateStream(&follower));
    OK(aclrtCreateEvent(&event));
    OK(aclrtSetStreamFailureMode(stream, ACL_STOP_ON_FAILURE));
    FAILS_QUIETLY(ACL_ERROR_INVALID_PARAM, aclrtStreamAbort(NULL), "null");
    for (int is_device = 0; is_device < 2; is_device++) {
        hold(stream);
        OK(aclrtMemsetAsync(data, 4, 0, 4, stream));
        OK(aclrtLaunchCallback(never, NULL, ACL_CALLBACK_BLOCK, stream));
        OK(aclrtLaunchCallback(never, NULL, ACL_CALLBACK_NO_BLOCK, stream));
        OK(aclrtRecordEvent(event, stream));
        if (is_device) {
            OK(aclrtStreamWaitEvent(follower, event));
            OK(aclrtMemsetAsync(data, 4, 0, 4, follower));
            CHECK(!is_idle(follower));
        }
        OK(pthread_create(&waiter, NULL, await_abort, stream));
        OK(is_device ? aclrtDeviceTaskAbort(0, 0) : aclrtStreamAbort(stream));
        OK(pthread_join(waiter, NULL));
        FAILS_QUIETLY(ABORTED, aclrtSynchronizeEvent(event), "dropped");
        EQUAL(aclrtSynchronizeStream(follower), is_device ? ABORTED : ACL_SUCCESS);
        OK(aclrtMemsetAsync(data + 1, 4, is_device, 4, stream));
        OK(aclrtRecordEvent(event, stream));
        OK(aclrtSynchronizeEvent(event));
        CHECK(is_blank(data, 1) && data[1] == is_device * 0x01010101);
    }
}

TEST(a_failure_in_stop_mode_halts_its_context_and_no_other) {
    print_no_errors();
    aclrtContext context;
    aclrtStream outsider, sibling, failing, unrelated;
    int32_t *data = blank(2);
    OK(aclrtCreateStream(&outsider));
    OK(aclrtCreateContext(&context, 0));
    OK(aclrtCreateStream(&sibling));
    for (int way = 0; way < 3; way++) {
        Rank me = alone();
        failing = me.stream;
        OK(aclrtSetStreamFailureMode(failing, ACL_STOP_ON_FAILURE));
        aclrtEvent gate = hold(sibling);
        OK(aclrtMemsetAsync(data, 4, 0, 4, sibling));
        OK(HcclRecv(data, 1, INT32, 0, me.comm, failing));
        OK(HcclRsCommAbort(me.comm));
        FAILS_QUIETLY(ANY_CODE, aclrtSynchronizeStream(failing), "Recv");
        OK(aclrtRecordEvent(gate, outsider));
        OK(aclrtCreateStream(&unrelated));
        for (int i = 1; i < 4; i++) OK(aclrtSetStreamFailureMode(unrelated, i % 2));
        OK(aclrtDestroyStream(unrelated));
        FAILS_QUIETLY(ANY_CODE, aclrtMemsetAsync(data, 4, 0, 4, sibling), "Recv");
        FAILS_QUIETLY(ANY_CODE, aclrtMemsetAsync(data, 4, 0, 4, NULL), "Recv");
        OK(aclrtSynchronizeStream(outsider));

        if (way == 0) OK(aclrtDeviceTaskAbort(0, 0));
        if (way == 1) OK(aclrtSetStreamFailureMode(failing, ACL_CONTINUE_ON_FAILURE));
        if (way == 2) OK(aclrtDestroyStream(failing));
        FAILS_QUIETLY(ANY_CODE, aclrtSynchronizeStream(sibling), "");
        OK(aclrtMemsetAsync(data + 1, 4, way, 4, sibling));
        OK(aclrtSynchronizeStream(sibling));
        CHECK(is_blank(data, 1) && data[1] == way * 0x01010101);
    }
}
