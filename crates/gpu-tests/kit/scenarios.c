/* The C interface with HCCL_DEVICE=cuda and four devices. The host never follows a device's address. */

#include "../../sdk-tests/c/harness/harness.h"

/* With HCCL_BUFFSIZE=1, the long calls take several chunks. */
enum { SHORT = 100, LONG = 300000 };

static size_t bytes(size_t count) { return count * sizeof(int32_t); }

static int32_t *on_device(size_t count) {
    void *buffer;
    OK(aclrtMalloc(&buffer, bytes(count), ACL_MEM_MALLOC_HUGE_FIRST));
    return buffer;
}

static int32_t *on_host(uint32_t owner, size_t count) {
    uses_heap = true;
    return numbers(owner, count);
}

static int32_t *in_pinned_memory(uint32_t owner, size_t count) {
    void *buffer;
    OK(aclrtMallocHost(&buffer, bytes(count)));
    return memcpy(buffer, on_host(owner, count), bytes(count));
}

static int32_t *uploaded(uint32_t owner, size_t count) {
    int32_t *buffer = on_device(count), *values = on_host(owner, count);
    OK(aclrtMemcpy(buffer, bytes(count), values, bytes(count), ACL_MEMCPY_HOST_TO_DEVICE));
    free(values);
    return buffer;
}

/* The result lasts until the thread's next call of this. */
static int32_t *downloaded(const int32_t *buffer, size_t count) {
    static _Thread_local int32_t *values;
    values = realloc(values, bytes(count));
    OK(aclrtMemcpy(values, bytes(count), buffer, bytes(count), ACL_MEMCPY_DEVICE_TO_HOST));
    return values;
}

static int32_t *after(Rank *me, const int32_t *buffer, size_t count) {
    OK(aclrtSynchronizeStream(me->stream));
    return downloaded(buffer, count);
}

static void make_every_call(Rank *me, size_t count, int32_t *(*make)(uint32_t, size_t)) {
    uint32_t id = me->id, size = me->size, next = (id + 1) % size, last = (id + size - 1) % size;
    size_t all = size * count;
    int32_t *in = make(id, all), *out = make(9, all);
    OK(HcclAllReduce(in, out, all, INT32, SUM, me->comm, me->stream));
    CHECK(has_sums(after(me, out, all), all, size, 0));
    OK(HcclReduceScatter(in, out, count, INT32, SUM, me->comm, me->stream));
    CHECK(has_sums(after(me, out, count), count, size, id * count));
    OK(HcclAllGather(in, out, count, INT32, me->comm, me->stream));
    CHECK(has_numbers(after(me, out + last * count, count), count, last, 0));
    OK(HcclAlltoAll(in, count, INT32, out, count, INT32, me->comm, me->stream));
    CHECK(has_numbers(after(me, out + next * count, count), count, next, id * count));
    OK(HcclScatter(id == 1 ? in : NULL, out, count, INT32, 1, me->comm, me->stream));
    CHECK(has_numbers(after(me, out, count), count, 1, id * count));
    OK(HcclReduce(in, id == 0 ? out : NULL, count, INT32, SUM, 0, me->comm, me->stream));
    CHECK(id != 0 || has_sums(after(me, out, count), count, size, 0));

    /* Blocks in reverse order, with gaps that must keep their values. */
    uint64_t counts[MAX_RANKS], places[MAX_RANKS];
    for (uint32_t rank = 0; rank < size; rank++)
        counts[rank] = count / 2 - rank, places[rank] = (size - 1 - rank) * count;
    int32_t *gapped = make(9, all);
    OK(HcclAllGatherV(in, counts[id], gapped, counts, places, INT32, me->comm, me->stream));
    int32_t *block = after(me, gapped + places[next], count);
    CHECK(has_numbers(block, counts[next], next, 0));
    CHECK(has_numbers(block + count / 2, count / 2, 9, places[next] + count / 2));

    HcclSendRecvItem ring[] = {{HCCL_SEND, in, count, INT32, next}, {HCCL_RECV, out, count, INT32, last}};
    OK(HcclBatchSendRecv(ring, 2, me->comm, me->stream));
    CHECK(has_numbers(after(me, out, count), count, last, 0));
    OK(HcclBarrier(me->comm, me->stream));
    OK(HcclAllGather(in + id * count, in, count, INT32, me->comm, me->stream));
    OK(HcclBroadcast(in, count, INT32, 1, me->comm, me->stream));
    CHECK(has_numbers(after(me, in + (size - 1) * count, count), count, size - 1, all - count));
}

static void make_all_calls(Rank *me) {
    make_every_call(me, SHORT, uploaded);
    make_every_call(me, LONG, uploaded);
    make_every_call(me, SHORT, me->id == 1 ? uploaded : on_host);
}

SCENARIO(every_call_among_processes) { on_joined_processes(3, make_all_calls); }
SCENARIO(every_call_among_threads) { on_joined_threads(3, make_all_calls); }

/* The driver counts it as the device's, so a call uses it where it lies. */
static void make_pinned_calls(Rank *me) { make_every_call(me, SHORT, in_pinned_memory); }

SCENARIO(pinned_buffers_among_processes) { on_joined_processes(2, make_pinned_calls); }

SCENARIO(memory_is_the_gpu_s) {
    size_t free_bytes, total;
    void *pinned;
    CHECK(strcmp(aclrtGetSocName(), "HostCPU") != 0);
    OK(aclrtGetMemInfo(ACL_HBM_MEM, &free_bytes, &total));
    CHECK(0 < free_bytes && free_bytes <= total);
    int32_t *buffer = on_device(8), *values = uploaded(1, 8), plain[2];
    /* The kernel reads it, and says when the host cannot. */
    int ends[2];
    OK(pipe(ends));
    EQUAL(write(ends[1], buffer, 1), -1);
    EQUAL(downloaded(buffer, 8)[0], 0);

    OK(aclrtMemset(buffer, bytes(8), 0xFF, bytes(8)));
    OK(aclrtMemcpy2d(buffer, bytes(4), values, bytes(2), bytes(2), 2, ACL_MEMCPY_DEVICE_TO_DEVICE));
    int32_t *rows = downloaded(buffer, 8);
    CHECK(has_numbers(rows, 2, 1, 0) && is_blank(rows + 2, 2) && has_numbers(rows + 4, 2, 1, 2));
    OK(aclrtMallocHost(&pinned, bytes(8)));
    EQUAL(*(int32_t *)pinned, 0);
    OK(aclrtMemcpyAsync(pinned, bytes(8), values, bytes(8), ACL_MEMCPY_DEVICE_TO_HOST, NULL));
    OK(aclrtMemsetAsync(plain, sizeof plain, 0xFF, sizeof plain, NULL));
    OK(aclrtSynchronizeDevice());
    CHECK(has_numbers(pinned, 8, 1, 0) && is_blank(plain, 2));

    OK(aclrtSetDevice(1));
    OK(aclrtMemset(buffer, bytes(8), 0xFF, bytes(8)));
    CHECK(is_blank(downloaded(buffer, 8), 8));
    FAILS_WITH(ACL_ERROR_RT_MEMORY_ALLOCATION, aclrtMalloc(&pinned, 1ull << 44, 0), "out of memory");
    FAILS(aclrtFreeHost(buffer), "aclrtMallocHost");
    OK(aclrtFree(buffer));
    FAILS(aclrtFree(buffer), "freed already");
}

SCENARIO(mistakes_are_refused_at_once) {
    Rank me = alone();
    int32_t *buffer = uploaded(0, 1 << 20), *end = buffer + (1 << 20) - 1;
    void *window;
    FAILS_WITH(HCCL_E_PTR, HcclAllReduce(NULL, end, 1, INT32, SUM, me.comm, me.stream), "null");
    FAILS_WITH(HCCL_E_PARA, HcclBroadcast(end, 1, INT32, 1, me.comm, me.stream), "root is 1");
    FAILS(HcclAllReduce(buffer, end, 2, INT32, SUM, me.comm, me.stream), "ends after 4");
    FAILS(aclrtMemsetAsync(end, 8, 0, 8, me.stream), "ends after 4");
    FAILS(aclmdlRICaptureBegin(me.stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL), "stream capture");
    FAILS(HcclCommSymWinRegister(me.comm, buffer, 4, &window, 0), "registered memory");
    FAILS(HcclCommResume(me.comm), "resuming");
    OK(HcclAllReduce(buffer + 1, end, 1, INT32, SUM, me.comm, me.stream));
    CHECK(has_numbers(after(&me, end, 1), 1, 0, 1));
}

static int32_t *watched;
static atomic_int callbacks;

static void look(void *unused) {
    (void)unused;
    callbacks += has_numbers(downloaded(watched, LONG), LONG, 2, 0);
}

SCENARIO(events_and_callbacks_keep_their_order) {
    aclrtStream first, second;
    aclrtEvent start, end;
    aclrtEventRecordedStatus status;
    float milliseconds = -1;
    int32_t *source = uploaded(2, LONG), *middle = on_device(LONG);
    watched = on_device(LONG);
    OK(aclrtCreateStream(&first));
    OK(aclrtCreateStream(&second));
    OK(aclrtCreateEvent(&start));
    OK(aclrtCreateEvent(&end));

    /* The wait comes before its record, which comes before its stream may go on. */
    OK(aclrtStreamWaitEvent(second, end));
    OK(aclrtMemcpyAsync(watched, bytes(LONG), middle, bytes(LONG), ACL_MEMCPY_DEFAULT, second));
    OK(aclrtLaunchCallback(look, NULL, ACL_CALLBACK_NO_BLOCK, second));
    OK(aclrtLaunchCallback(look, NULL, ACL_CALLBACK_BLOCK, second));
    aclrtEvent gate = hold(first);
    OK(aclrtRecordEvent(start, first));
    OK(aclrtMemcpyAsync(middle, bytes(LONG), source, bytes(LONG), ACL_MEMCPY_DEFAULT, first));
    OK(aclrtRecordEvent(end, first));
    OK(aclrtFree(source));
    OK(aclrtQueryEventStatus(end, &status));
    CHECK(status == ACL_EVENT_RECORDED_STATUS_NOT_READY && !is_idle(second));
    FAILS_WITH(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, aclrtSynchronizeStreamWithTimeout(second, 1), "busy");

    release(gate);
    OK(aclrtSynchronizeEvent(end));
    CHECK(has_numbers(downloaded(middle, LONG), LONG, 2, 0) && is_idle(first));
    OK(aclrtEventElapsedTime(&milliseconds, start, end));
    CHECK(milliseconds > 0);
    OK(aclrtSynchronizeStreamWithTimeout(second, 30000));
    OK(aclrtDestroyStream(second));
    EQUAL(callbacks, 2);
}

SCENARIO(one_thread_drives_all_ranks) {
    int32_t devices[] = {0, 1}, *buffers[2][4];
    uint32_t reversed[] = {1, 0};
    HcclComm comms[2], subsets[2];
    aclrtStream streams[2][2];
    OK(HcclCommInitAll(2, devices, comms));
    OK(HcclGroupStart());
    for (int id = 0; id < 2; id++) {
        OK(aclrtSetDevice(id));
        OK(HcclCreateSubCommConfig(&comms[id], 2, reversed, 7, 1 - id, NULL, &subsets[id]));
        for (int i = 0; i < 2; i++) OK(aclrtCreateStream(&streams[id][i]));
        for (int i = 0; i < 4; i++) buffers[id][i] = uploaded(i == 0 ? id : 5 + i + id, SHORT);
    }
    OK(HcclGroupEnd());

    /* Calls are paired in the order in which they were made, though rank 0's first is held up. */
    aclrtEvent gate = hold(streams[0][0]);
    for (int id = 0; id < 2; id++) {
        int32_t **own = buffers[id];
        OK(HcclAllReduce(own[0], own[2], SHORT, INT32, SUM, comms[id], streams[id][0]));
        OK(HcclAllReduce(own[1], own[1], SHORT, INT32, SUM, comms[id], streams[id][1]));
    }
    release(gate);
    /* Each sends on one communicator, and receives on the other. */
    OK(HcclGroupStart());
    OK(HcclSend(buffers[0][0], SHORT, INT32, 1, comms[0], streams[0][0]));
    OK(HcclRecv(buffers[0][3], SHORT, INT32, 0, subsets[0], streams[0][0]));
    OK(HcclSend(buffers[1][0], SHORT, INT32, 1, subsets[1], streams[1][0]));
    OK(HcclRecv(buffers[1][3], SHORT, INT32, 0, comms[1], streams[1][0]));
    OK(HcclGroupEnd());
    for (int id = 0; id < 2; id++) {
        OK(aclrtSetDevice(id));
        OK(aclrtSynchronizeDevice());
        CHECK(has_sums(downloaded(buffers[id][2], SHORT), SHORT, 2, 0));
        CHECK(has_numbers(downloaded(buffers[id][3], SHORT), SHORT, 1 - id, 0));
    }
}

static void disagree(Rank *me) {
    int32_t *buffer = uploaded(me->id, SHORT);
    int code = HcclAllReduce(buffer, buffer, SHORT - me->id, INT32, SUM, me->comm, me->stream);
    FAILS_QUIETLY(ANY_CODE, or_synchronize(code, me->stream), "count");
    CHECK(has_numbers(downloaded(buffer, SHORT), SHORT, me->id, 0));
}

SCENARIO(ranks_that_disagree_get_no_data) {
    print_no_errors();
    on_joined_processes(2, disagree);
}

static void give_up_on_rank_1(Rank *me) {
    HcclResult failure = HCCL_SUCCESS;
    /* Or the failure could reach rank 1 while it is joining. */
    meet();
    if (me->id == 0) {
        aclrtStream doomed;
        OK(aclrtCreateStream(&doomed));
        OK(HcclBroadcast(on_device(SHORT), SHORT, INT32, 0, me->comm, doomed));
        CHECK(!is_idle(doomed));
        OK(aclrtDestroyStreamForce(doomed));
    }
    EVENTUALLY(HcclGetCommAsyncError(me->comm, &failure) == 0 && failure == HCCL_E_REMOTE);
}

SCENARIO(ending_a_stream_ends_its_wait_for_a_peer) {
    print_no_errors();
    on_joined_threads(2, give_up_on_rank_1);
}

static void outlive_rank_2(Rank *me) {
    int32_t *buffer = uploaded(me->id, SHORT);
    uint32_t lost = 2;
    HcclComm shrunk;
    OK(join(me, NULL));
    meet();
    if (me->id == lost) signal_rank(lost, SIGKILL);
    int code = HcclAllReduce(buffer, buffer, SHORT, INT32, SUM, me->comm, me->stream);
    FAILS_QUIETLY(ANY_CODE, or_synchronize(code, me->stream), "rank 2");
    OK(HcclRsCommShrink(me->comm, 1, &lost, &shrunk));
    OK(HcclAllReduce(buffer, buffer, SHORT, INT32, SUM, shrunk, me->stream));
    CHECK(has_sums(after(me, buffer, SHORT), SHORT, 2, 0));
    exit(0);
}

SCENARIO(survivors_go_on_without_a_killed_rank) {
    print_no_errors();
    on_processes(3, outlive_rank_2);
}
