/* Streams and events. */

#include "../harness/harness.h"

static aclrtStream new_stream(void) {
    aclrtStream stream;
    OK(aclrtCreateStreamWithConfig(&stream, 0, ACL_STREAM_FAST_LAUNCH));
    return stream;
}

static bool is_reached(aclrtEvent event) {
    aclrtEventRecordedStatus status;
    OK(aclrtQueryEventStatus(event, &status));
    return status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
}

static bool lets_pass(aclrtEvent event) {
    aclrtEventWaitStatus status;
    OK(aclrtQueryEventWaitStatus(event, &status));
    return status == ACL_EVENT_WAIT_STATUS_COMPLETE;
}

TEST(a_plain_event_is_a_latch_that_can_be_reused) {
    aclrtStream stream = new_stream(), other = new_stream();
    aclrtEvent latch;
    OK(aclrtCreateEventWithFlag(&latch, ACL_EVENT_SYNC));
    for (int round = 0; round < 3; round++) {
        int32_t *word = blank(1);
        OK(aclrtStreamWaitEvent(stream, latch));
        CHECK(!lets_pass(latch));
        OK(aclrtResetEvent(latch, stream));
        OK(aclrtMemsetAsync(word, 4, 0, 4, stream));
        aclError waited = aclrtSynchronizeStreamWithTimeout(stream, 10);
        EQUAL(waited, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
        /* A loop of timed waits prints its sentence only once. */
        if (round == 0) FAILS(waited, "10 ms");
        CHECK(is_blank(word, 1));
        OK(aclrtRecordEvent(latch, other));
        OK(aclrtSynchronizeStream(stream));
        CHECK(*word == 0 && lets_pass(latch) && !is_reached(latch));
    }
}

TEST(an_ex_event_binds_to_the_record_before_the_wait) {
    aclrtStream producer = new_stream(), consumer = new_stream();
    aclrtEvent event;
    OK(aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC));
    OK(aclrtStreamWaitEvent(consumer, event));
    OK(aclrtSynchronizeStream(consumer));
    CHECK(is_reached(event));

    int32_t *made = blank(1), *copy = blank(1);
    aclrtEvent gate = hold(producer);
    OK(aclrtMemsetAsync(made, 4, 1, 4, producer));
    OK(aclrtRecordEvent(event, producer));
    OK(aclrtStreamWaitEvent(consumer, event));
    OK(aclrtMemcpyAsync(copy, 4, made, 4, ACL_MEMCPY_DEVICE_TO_DEVICE, consumer));
    OK(aclrtRecordEvent(event, NULL));
    CHECK(!is_idle(consumer));
    release(gate);
    OK(aclrtSynchronizeStream(consumer));
    EQUAL(*copy, 0x01010101);
    FAILS(aclrtResetEvent(event, consumer), "");
}

static double milliseconds(void) {
    struct timespec now;
    OK(clock_gettime(CLOCK_MONOTONIC, &now));
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

/* The bounds follow from the order of the calls, however slow the machine is. */
TEST(elapsed_time_is_milliseconds_between_the_stream_s_arrivals) {
    aclrtStream stream = new_stream();
    aclrtEvent start, end;
    float elapsed;
    OK(aclrtCreateEvent(&start));
    OK(aclrtCreateEventWithFlag(&end, ACL_EVENT_TIME_LINE));
    FAILS(aclrtEventElapsedTime(&elapsed, start, end), "");
    for (int round = 0; round < 2; round++) {
        double outer = milliseconds();
        OK(aclrtRecordEvent(start, stream));
        OK(aclrtSynchronizeEvent(start));
        aclrtEvent gate = hold(stream);
        OK(aclrtRecordEvent(end, stream));
        double inner = milliseconds();
        CHECK(is_reached(start) && !is_reached(end));
        FAILS_WITH(ACL_ERROR_RT_EVENT_NOT_COMPLETE, aclrtEventElapsedTime(&elapsed, start, end),
                   "");
        usleep(20000);
        inner = milliseconds() - inner;
        release(gate);
        OK(aclrtSynchronizeEvent(end));
        OK(aclrtEventElapsedTime(&elapsed, start, end));
        CHECK(inner <= elapsed && elapsed <= milliseconds() - outer);
    }
    OK(aclrtDestroyStream(stream));
    OK(aclrtDestroyEvent(start));
    OK(aclrtDestroyEvent(end));
}

static void fill_slowly(void *word) {
    usleep(20000);
    *(int32_t *)word = 0;
}

TEST(synchronizing_a_device_waits_for_all_its_streams_and_no_others) {
    OK(aclrtSetDevice(1));
    aclrtEvent gate = hold(new_stream());
    OK(aclrtSetDevice(2));
    int32_t *words = blank(2);
    OK(aclrtLaunchCallback(fill_slowly, &words[0], ACL_CALLBACK_BLOCK, NULL));
    OK(aclrtLaunchCallback(fill_slowly, &words[1], ACL_CALLBACK_BLOCK, new_stream()));
    OK(aclrtSynchronizeDevice());
    CHECK(words[0] == 0 && words[1] == 0);
    release(gate);
}

TEST(destroying_a_stream_waits_for_its_work) {
    aclrtStream stream = new_stream();
    int32_t *word = blank(1);
    OK(aclrtLaunchCallback(fill_slowly, word, ACL_CALLBACK_BLOCK, stream));
    OK(aclrtDestroyStream(stream));
    EQUAL(*word, 0);
}

static void never_synchronize(Rank *me) {
    enum { COUNT = 1 << 20 };
    int32_t *buffer = numbers(me->id, COUNT);
    OK(HcclAllReduce(buffer, buffer, COUNT, INT32, SUM, me->comm, NULL));
    /* Rank 1 leaves the library alone until rank 0 has its result. */
    if (me->id == 0) EVENTUALLY(is_idle(NULL));
    meet();
    EVENTUALLY(is_idle(NULL));
    CHECK(has_sums(buffer, COUNT, 2, 0));
}

TEST(queued_work_runs_without_being_waited_for) { on_joined_processes(2, never_synchronize); }
