/* Host functions in stream order. */

#include "../harness/harness.h"

typedef struct {
    const int32_t *watched;
    int32_t seen;
    pthread_t thread;
    atomic_bool has_run;
} Witness;

static void look(void *argument) {
    Witness *witness = argument;
    witness->seen = *witness->watched;
    witness->thread = pthread_self();
    witness->has_run = true;
}

static void look_between_calls(Rank *me) {
    int32_t *word = numbers(me->id, 1);
    Witness witness = {.watched = word};
    OK(HcclAllReduce(word, word, 1, INT32, SUM, me->comm, me->stream));
    OK(aclrtLaunchCallback(look, &witness, ACL_CALLBACK_BLOCK, me->stream));
    OK(aclrtMemsetAsync(word, 4, 0, 4, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(witness.has_run && has_sums(&witness.seen, 1, me->size, 0) && *word == 0);
}

TEST(a_callback_runs_in_order_with_no_subscriber) { on_joined_processes(3, look_between_calls); }

static atomic_bool may_return, has_returned;

static void linger(void *unused) {
    (void)unused;
    EVENTUALLY(may_return);
    has_returned = true;
}

TEST(a_callback_that_does_not_block_lets_the_stream_go_on) {
    int32_t *word = blank(1);
    OK(aclrtLaunchCallback(linger, NULL, ACL_CALLBACK_NO_BLOCK, NULL));
    OK(aclrtMemsetAsync(word, 4, 0, 4, NULL));
    EVENTUALLY(*(volatile int32_t *)word == 0);
    may_return = true;
    EVENTUALLY(has_returned);
}

static atomic_bool is_done;

static void *process_reports(void *unused) {
    while (!is_done) aclrtProcessReport(10);
    return unused;
}

TEST(a_subscribed_thread_runs_the_stream_s_callbacks) {
    aclrtStream stream;
    pthread_t subscriber;
    Witness during = {.watched = blank(1)}, after = {.watched = blank(1)};
    OK(aclrtCreateStream(&stream));
    /* It starts before it is subscribed, as in clients, and its idle rounds print nothing. */
    OK(pthread_create(&subscriber, NULL, process_reports, NULL));
    usleep(30000);

    OK(aclrtSubscribeReport(subscriber, stream));
    OK(aclrtLaunchCallback(look, &during, ACL_CALLBACK_BLOCK, stream));
    OK(aclrtSynchronizeStream(stream));
    CHECK(during.has_run && pthread_equal(during.thread, subscriber));

    OK(aclrtUnSubscribeReport(subscriber, stream));
    OK(aclrtLaunchCallback(look, &after, ACL_CALLBACK_BLOCK, stream));
    OK(aclrtSynchronizeStream(stream));
    CHECK(after.has_run && !pthread_equal(after.thread, subscriber));
    FAILS(aclrtUnSubscribeReport(subscriber, stream), "");

    is_done = true;
    OK(pthread_join(subscriber, NULL));
}
