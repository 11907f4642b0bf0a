/* Capturing streams into graphs, and replaying those. */

#include "../harness/harness.h"

#define GLOBAL ACL_MODEL_RI_CAPTURE_MODE_GLOBAL
#define THREAD_LOCAL ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL
#define RELAXED ACL_MODEL_RI_CAPTURE_MODE_RELAXED
#define COPY ACL_MEMCPY_DEVICE_TO_DEVICE

static aclmdlRICaptureStatus status_of(aclrtStream stream, aclmdlRI *graph) {
    aclmdlRICaptureStatus status;
    OK(aclmdlRICaptureGetInfo(stream, &status, graph));
    return status;
}

static aclmdlRI end_capture(aclrtStream stream) {
    aclmdlRI graph;
    OK(aclmdlRICaptureEnd(stream, &graph));
    return graph;
}

static void replay_sums(Rank *me) {
    enum { CALLS = 50, EACH = 64, COUNT = CALLS * EACH, BYTES = 4 * COUNT };
    int32_t *own = numbers(me->id, COUNT), *input = blank(COUNT), *sums = blank(COUNT);
    int32_t *passed = blank(COUNT), *cleared = blank(1);
    OK(aclmdlRICaptureBegin(me->stream, THREAD_LOCAL));
    OK(aclrtMemcpyAsync(input, BYTES, own, BYTES, COPY, me->stream));
    for (int at = 0; at < COUNT; at += EACH) {
        OK(HcclAllReduce(input + at, sums + at, EACH, INT32, SUM, me->comm, me->stream));
    }
    OK(HcclGroupStart());
    OK(HcclRecv(passed, COUNT, INT32, (me->id + 1) % me->size, me->comm, me->stream));
    OK(HcclSend(input, COUNT, INT32, (me->id + me->size - 1) % me->size, me->comm, me->stream));
    OK(HcclGroupEnd());
    OK(aclrtMemsetAsync(cleared, 4, 0, 4, me->stream));
    aclmdlRI graph = end_capture(me->stream);
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(is_blank(input, COUNT) && is_blank(sums, COUNT) && is_blank(cleared, 1));

    for (size_t first = 0; first < 3; first++) {
        for (size_t i = 0; i < COUNT; i++) own[i] = number(me->id, first + i);
        OK(aclmdlRIExecuteAsync(graph, me->stream));
        if (first == 2) OK(aclmdlRIDestroy(graph));
        OK(aclrtSynchronizeStream(me->stream));
        CHECK(has_sums(sums, COUNT, me->size, first) && *cleared == 0);
        CHECK(has_numbers(passed, COUNT, (me->id + 1) % me->size, first));
    }
    check_all_reduce(me);
}

TEST_ON_SERVERS_TOO(a_graph_replays_calls_copies_and_fills) { on_joined_processes(3, replay_sums); }
TEST(threads_capture_side_by_side) { on_joined_threads(2, replay_sums); }

TEST(an_event_draws_another_stream_into_a_capture) {
    aclrtStream first = alone().stream, second;
    aclrtEvent fork, join;
    aclmdlRI seen[2];
    int32_t *source = numbers(0, 4), *middle = blank(4), *target = blank(4);
    OK(aclrtCreateStream(&second));
    OK(aclrtCreateEvent(&fork));
    OK(aclrtCreateEventExWithFlag(&join, ACL_EVENT_SYNC));
    OK(aclmdlRICaptureBegin(first, GLOBAL));
    EQUAL(status_of(second, NULL), ACL_MODEL_RI_CAPTURE_STATUS_NONE);
    OK(aclrtRecordEvent(fork, first));
    OK(aclrtStreamWaitEvent(second, fork));
    OK(aclrtResetEvent(fork, second));
    OK(aclrtMemcpyAsync(middle, 16, source, 16, COPY, second));
    OK(aclrtRecordEvent(join, second));
    OK(aclrtStreamWaitEvent(first, join));
    OK(aclrtMemcpyAsync(target, 16, middle, 16, COPY, first));
    EQUAL(status_of(first, &seen[0]), ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE);
    EQUAL(status_of(second, &seen[1]), ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE);
    FAILS(aclmdlRICaptureEnd(second, &seen[1]), "the stream that began it");
    FAILS(aclmdlRIExecuteAsync(seen[0], NULL), "still being captured");
    FAILS(aclmdlRIDestroy(seen[0]), "still being captured");
    aclmdlRI graph = end_capture(first);
    CHECK(graph == seen[0] && graph == seen[1] && is_blank(middle, 4));
    EQUAL(status_of(second, &seen[1]), ACL_MODEL_RI_CAPTURE_STATUS_NONE);
    CHECK(seen[1] == NULL);
    OK(aclmdlRIExecuteAsync(graph, second));
    OK(aclrtSynchronizeStream(second));
    CHECK(has_numbers(target, 4, 0, 0));
}

static void *fill_elsewhere(void *is_allowed) {
    int32_t word;
    if (is_allowed) OK(aclrtMemset(&word, 4, 0, 4));
    if (!is_allowed) FAILS(aclrtMemset(&word, 4, 0, 4), "being captured");
    aclmdlRICaptureMode mode = THREAD_LOCAL;
    OK(aclmdlRICaptureThreadExchangeMode(&mode));
    EQUAL(mode, GLOBAL);
    OK(aclrtMemset(&word, 4, 0, 4));
    return NULL;
}

static void *end_strict_capture(void *stream) {
    FAILS(aclmdlRICaptureEnd(stream, &(aclmdlRI){NULL}), "another thread began");
    return NULL;
}

static void *on_another_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, body, argument));
    OK(pthread_join(thread, &argument));
    return argument;
}

TEST(the_mode_says_who_may_copy_at_once_and_who_may_end_a_capture) {
    aclrtStream stream = alone().stream;
    int32_t words[2] = {0};
    for (aclmdlRICaptureMode mode = GLOBAL; mode < RELAXED; mode++) {
        OK(aclmdlRICaptureBegin(stream, mode));
        on_another_thread(fill_elsewhere, mode == GLOBAL ? NULL : words);
        FAILS(aclrtMemcpy(words, 4, words + 1, 4, COPY), "being captured");
        aclmdlRICaptureMode own = RELAXED;
        OK(aclmdlRICaptureThreadExchangeMode(&own));
        OK(aclrtMemcpy(words, 4, words + 1, 4, COPY));
        OK(aclmdlRICaptureThreadExchangeMode(&own));
        EQUAL(own, RELAXED);
        on_another_thread(end_strict_capture, stream);
        OK(aclmdlRIDestroy(end_capture(stream)));
    }
    OK(aclmdlRICaptureBegin(stream, RELAXED));
    OK(aclrtMemcpy(words, 4, words + 1, 4, COPY));
    OK(aclmdlRIDestroy(on_another_thread(end_capture, stream)));

    OK(aclmdlRICaptureBegin(stream, GLOBAL));
    OK(aclrtDestroyStream(stream));
    OK(aclrtMemcpy(words, 4, words + 1, 4, COPY));
}

static void do_nothing(void *unused) { (void)unused; }

TEST(misuse_of_a_capture_is_refused) {
    Rank me = alone();
    aclmdlRI graph = &graph;
    FAILS(aclmdlRICaptureBegin(me.stream, 3), "no aclmdlRICaptureMode");
    FAILS(aclmdlRICaptureThreadExchangeMode(NULL), "mode is null");
    FAILS(aclmdlRICaptureEnd(me.stream, &graph), "no capture began");
    OK(aclmdlRICaptureBegin(me.stream, GLOBAL));
    FAILS(aclmdlRICaptureBegin(me.stream, GLOBAL), "another capture");
    FAILS(aclmdlRICaptureEnd(me.stream, NULL), "modelRI is null");
    FAILS_WITH(ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
               aclrtLaunchCallback(do_nothing, NULL, ACL_CALLBACK_NO_BLOCK, me.stream), "callback");
    EQUAL(status_of(me.stream, NULL), ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE);
    FAILS(aclrtSynchronizeStream(me.stream), "cannot synchronize during a capture");
    EQUAL(status_of(me.stream, NULL), ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED);
    FAILS(aclmdlRICaptureEnd(me.stream, &graph), "spoilt by a synchronize");
    CHECK(graph == NULL);
    check_all_reduce(&me);

    OK(aclmdlRICaptureBegin(me.stream, GLOBAL));
    OK(HcclBarrier(me.comm, me.stream));
    graph = end_capture(me.stream);
    OK(HcclCommDestroy(me.comm));
    FAILS(aclmdlRIExecuteAsync(graph, me.stream), "communicators is gone");
    OK(aclmdlRIDestroy(graph));
    FAILS_WITH(ACL_ERROR_RT_INVALID_HANDLE, aclmdlRIExecuteAsync(graph, me.stream), "no graph");
    FAILS_WITH(ACL_ERROR_RT_INVALID_HANDLE, aclmdlRIDestroy(me.stream), "no graph");
}

static void replay_another_graph(Rank *me) {
    int32_t *buffer = blank(8);
    OK(aclmdlRICaptureBegin(me->stream, GLOBAL));
    OK(HcclAllReduce(buffer, buffer, 4 + me->id, INT32, SUM, me->comm, me->stream));
    aclError queued = aclmdlRIExecuteAsync(end_capture(me->stream), me->stream);
    FAILS(or_synchronize(queued, me->stream), "the count is 4 on rank 0 but 5 on rank 1");
}

TEST(graphs_that_differ_are_refused_on_every_rank) { on_joined_processes(2, replay_another_graph); }
