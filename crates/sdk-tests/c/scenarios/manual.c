/* The manual's examples, with the variables that they take for granted. */

#include <hccl/hccl_res.h>
#include <hccl/hcomm_primitives.h>

#include "../harness/harness.h"

enum { COUNT = 100 };

static void replay_a_step(Rank *me) {
    enum { layers = 2 };
    float *grad[layers] = {(float *)blank(COUNT), (float *)blank(COUNT)};
    uint64_t count[layers] = {1, 1};
    HcclComm comm = me->comm;
    aclrtStream stream = me->stream;
    *grad[0] = 1, *grad[1] = 2;
#include "graphs-0.inc"
    OK(aclrtSynchronizeStream(stream));
    CHECK(*grad[0] == 2 && *grad[1] == 4);
}

TEST(the_manuals_graph) { on_joined_processes(2, replay_a_step); }

static void pass_a_message(Rank *me) {
    enum { READY, DONE, timeout_ms = 0, len = COUNT * sizeof(int32_t) };
    ThreadHandle thread;
    ChannelHandle channel;
    HcclChannelDesc wanted;
    void *own_buffer, *senders_buffer;
    uint64_t room;
    int32_t *data = numbers(me->id, COUNT);
    OK(HcclChannelDescInit(&wanted, 1));
    wanted.remoteRank = 1 - me->id;
    wanted.notifyNum = 2;
    OK(HcclChannelAcquire(me->comm, COMM_ENGINE_CPU, &wanted, 1, &channel));
    OK(HcclThreadAcquireWithStream(me->comm, COMM_ENGINE_CPU, me->stream, 0, &thread));
    OK(HcclGetHcclBuffer(me->comm, &own_buffer, &room));
    OK(HcclChannelGetHcclBuffer(me->comm, channel, &senders_buffer, &room));
    if (me->id == 0) {
#include "custom-operators-0.inc"
    } else {
#include "custom-operators-1.inc"
    }
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(data[COUNT - 1] == number(0, COUNT - 1));
}

TEST(the_manuals_operator) { on_joined_processes(2, pass_a_message); }

static void write_a_window_and_recover(Rank *me) {
    enum { bytes = COUNT * sizeof(int32_t) };
    int32_t *buffer = blank(COUNT), *data = numbers(me->id, COUNT), device = me->id;
    uint32_t peer = 1 - me->id;
    HcclComm comm = me->comm;
    aclrtStream stream = me->stream;
    HcclCommSymWindow window;
    void *theirs;
#include "compatibility-0.inc"
    CHECK(has_numbers(buffer, COUNT, peer, 0));
#include "compatibility-1.inc"
    check_all_reduce(me);
}

TEST(the_manuals_window_and_recovery) { on_joined_processes(2, write_a_window_and_recover); }
