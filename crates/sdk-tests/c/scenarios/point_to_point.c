/* Sends, receives and batches outside groups. */

#include "../harness/harness.h"

enum { LARGE = 1 << 20 };

static void send_several(Rank *me) {
    const size_t counts[] = {1, LARGE, 0, 777};
    int32_t *buffers[LENGTH(counts)];
    for (uint32_t i = 0; i < LENGTH(counts); i++) {
        buffers[i] = me->id == 0 ? numbers(i, counts[i]) : blank(counts[i]);
        if (me->id == 0) OK(HcclSend(buffers[i], counts[i], INT32, 2, me->comm, me->stream));
        if (me->id == 2) OK(HcclRecv(buffers[i], counts[i], INT32, 0, me->comm, me->stream));
    }
    OK(aclrtSynchronizeStream(me->stream));
    for (uint32_t i = 0; i < LENGTH(counts) && me->id == 2; i++) {
        CHECK(has_numbers(buffers[i], counts[i], i, 0));
    }
    check_all_reduce(me);
}

TEST(sends_arrive_in_order_and_do_not_involve_others) { on_joined_processes(3, send_several); }

static void exchange_in_a_batch(Rank *me) {
    int32_t *in = numbers(me->id, me->size * LARGE), *out = blank(me->size * LARGE);
    HcclSendRecvItem items[2 * MAX_RANKS];
    for (uint32_t i = 0; i < me->size; i++) {
        items[i] = (HcclSendRecvItem){HCCL_SEND, in + i * LARGE, LARGE, INT32, i};
        items[me->size + i] = (HcclSendRecvItem){HCCL_RECV, out + i * LARGE, LARGE, INT32, i};
    }
    aclrtEvent gate = hold(me->stream);
    OK(HcclBatchSendRecv(items, 2 * me->size, me->comm, me->stream));
    memset(items, 0x7F, sizeof items);
    release(gate);
    OK(aclrtSynchronizeStream(me->stream));
    for (uint32_t i = 0; i < me->size; i++) {
        CHECK(has_numbers(out + i * LARGE, LARGE, i, me->id * LARGE));
    }
}

TEST(a_batch_is_copied_and_its_items_run_together) { on_joined_processes(3, exchange_in_a_batch); }

static void batch_against_plain(Rank *me) {
    int32_t *buffer = numbers(me->id, 9);
    HcclSendRecvItem items[] = {{HCCL_SEND, buffer, 4, INT32, 1},
                                {HCCL_SEND, buffer + 4, 5, INT32, 1}};
    if (me->id == 0) OK(HcclBatchSendRecv(items, 2, me->comm, me->stream));
    for (int i = 0; i < 2 && me->id == 1; i++) {
        OK(HcclRecv(items[i].buf, items[i].count, INT32, 0, me->comm, me->stream));
    }
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(has_numbers(buffer, 9, 0, 0));
}

TEST(items_for_one_peer_match_plain_calls_in_order) { on_joined_processes(2, batch_against_plain); }
