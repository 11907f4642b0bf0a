/* Every collective, on data that differs by rank and index. */

#include "../harness/harness.h"

static const size_t COUNTS[] = {0, 1, 1000, 200003};

static void finish(const Rank *me, HcclResult queued) {
    OK(queued);
    OK(aclrtSynchronizeStream(me->stream));
}

static void all_reduce(Rank *me, size_t count) {
    int32_t *in = numbers(me->id, count), *out = blank(count + 1);
    finish(me, HcclAllReduce(in, out, count, INT32, SUM, me->comm, me->stream));
    CHECK(has_sums(out, count, me->size, 0) && is_blank(out + count, 1));
    CHECK(has_numbers(in, count, me->id, 0));
    finish(me, HcclAllReduce(in, in, count, INT32, HCCL_REDUCE_MAX, me->comm, me->stream));
    CHECK(has_numbers(in, count, me->size - 1, 0));
}

static void reduce(Rank *me, size_t count) {
    uint32_t root = me->size - 1;
    int32_t *in = numbers(me->id, count), *out = me->id == root ? blank(count) : NULL;
    finish(me, HcclReduce(in, out, count, INT32, SUM, root, me->comm, me->stream));
    CHECK(me->id != root || has_sums(out, count, me->size, 0));
    finish(me, HcclReduce(in, in, count, INT32, HCCL_REDUCE_MIN, root, me->comm, me->stream));
    CHECK(has_numbers(in, count, me->id == root ? 0 : me->id, 0));
}

static void broadcast(Rank *me, size_t count) {
    int32_t *buffer = numbers(me->id, count);
    finish(me, HcclBroadcast(buffer, count, INT32, me->size / 2, me->comm, me->stream));
    CHECK(has_numbers(buffer, count, me->size / 2, 0));
}

static void scatter(Rank *me, size_t count) {
    uint32_t root = me->size / 2;
    int32_t *in = me->id == root ? numbers(root, me->size * count) : NULL, *out = blank(count);
    finish(me, HcclScatter(in, out, count, INT32, root, me->comm, me->stream));
    CHECK(has_numbers(out, count, root, me->id * count));
    out = me->id == root ? in + root * count : blank(count);
    finish(me, HcclScatter(in, out, count, INT32, root, me->comm, me->stream));
    CHECK(has_numbers(out, count, root, me->id * count));
}

static void all_gather(Rank *me, size_t count) {
    for (int in_place = 0; in_place < 2; in_place++) {
        int32_t *in = numbers(me->id, count), *out = blank(me->size * count);
        if (in_place) in = memcpy(out + me->id * count, in, count * sizeof *in);
        finish(me, HcclAllGather(in, out, count, INT32, me->comm, me->stream));
        for (uint32_t i = 0; i < me->size; i++) CHECK(has_numbers(out + i * count, count, i, 0));
    }
}

static void reduce_scatter(Rank *me, size_t count) {
    for (int in_place = 0; in_place < 2; in_place++) {
        int32_t *in = numbers(me->id, me->size * count);
        int32_t *out = in_place ? in + me->id * count : blank(count);
        finish(me, HcclReduceScatter(in, out, count, INT32, SUM, me->comm, me->stream));
        CHECK(has_sums(out, count, me->size, me->id * count));
    }
}

static void all_to_all(Rank *me, size_t count) {
    for (int in_place = 0; in_place < 2; in_place++) {
        int32_t *in = numbers(me->id, me->size * count);
        int32_t *out = in_place ? in : blank(me->size * count);
        finish(me, HcclAlltoAll(in, count, INT32, out, count, INT32, me->comm, me->stream));
        for (uint32_t i = 0; i < me->size; i++) {
            CHECK(has_numbers(out + i * count, count, i, me->id * count));
        }
    }
}

/* Uneven, and for some pairs nothing. */
static size_t share(size_t count, uint32_t from, uint32_t to) {
    return count / (1 + (from + 2 * to) % 3) * ((from + to) % 4 != 1);
}

/* In reverse order, with a gap after each block. */
static size_t place(const Rank *me, size_t count, uint32_t block) {
    return (me->size - 1 - block) * (count + 1);
}

static void all_gather_v(Rank *me, size_t count) {
    uint64_t counts[MAX_RANKS], places[MAX_RANKS];
    for (uint32_t i = 0; i < me->size; i++) {
        counts[i] = share(count, i, 0);
        places[i] = place(me, count, i);
    }
    int32_t *in = numbers(me->id, count), *out = blank(me->size * (count + 1));
    finish(me,
           HcclAllGatherV(in, counts[me->id], out, counts, places, INT32, me->comm, me->stream));
    for (uint32_t i = 0; i < me->size; i++) {
        CHECK(has_numbers(out + places[i], counts[i], i, 0));
        CHECK(is_blank(out + places[i] + counts[i], count + 1 - counts[i]));
    }
}

static void reduce_scatter_v(Rank *me, size_t count) {
    uint64_t counts[MAX_RANKS], places[MAX_RANKS];
    for (uint32_t i = 0; i < me->size; i++) {
        counts[i] = share(count, 0, i);
        places[i] = place(me, count, i);
    }
    size_t mine = counts[me->id];
    int32_t *in = numbers(me->id, me->size * (count + 1)), *out = blank(mine + 1);
    finish(me, HcclReduceScatterV(in, counts, places, out, mine, INT32, SUM, me->comm, me->stream));
    CHECK(has_sums(out, mine, me->size, places[me->id]) && is_blank(out + mine, 1));
}

/* The receiver counts in halves of the sender's elements. */
static void all_to_all_v(Rank *me, size_t count) {
    uint64_t sent[MAX_RANKS], from[MAX_RANKS], received[MAX_RANKS], at[MAX_RANKS];
    for (uint32_t i = 0; i < me->size; i++) {
        sent[i] = share(count, me->id, i);
        from[i] = place(me, count, i);
        received[i] = 2 * share(count, i, me->id);
        at[i] = 2 * i * count;
    }
    int32_t *in = numbers(me->id, me->size * (count + 1)), *out = blank(me->size * count);
    finish(me, HcclAlltoAllV(in, sent, from, INT32, out, received, at, HCCL_DATA_TYPE_INT16,
                             me->comm, me->stream));
    for (uint32_t i = 0; i < me->size; i++) {
        size_t got = received[i] / 2;
        CHECK(has_numbers(out + i * count, got, i, from[me->id]));
        CHECK(is_blank(out + i * count + got, count - got));
    }
}

static void all_to_all_vc(Rank *me, size_t count) {
    uint64_t matrix[MAX_RANKS * MAX_RANKS];
    for (uint32_t i = 0; i < me->size * me->size; i++) {
        matrix[i] = share(count, i / me->size, i % me->size);
    }
    int32_t *in = numbers(me->id, me->size * count), *out = blank(me->size * count + 1);
    finish(me, HcclAlltoAllVC(in, matrix, INT32, out, INT32, me->comm, me->stream));
    for (uint32_t i = 0; i < me->size; i++) {
        size_t first = 0;
        for (uint32_t to = 0; to < me->id; to++) first += share(count, i, to);
        CHECK(has_numbers(out, share(count, i, me->id), i, first));
        out += share(count, i, me->id);
    }
    CHECK(is_blank(out, 1));
}

static void every_collective(Rank *me) {
    void (*const collectives[])(Rank *, size_t) = {
        all_reduce, reduce,       broadcast,        scatter,      all_gather,   reduce_scatter,
        all_to_all, all_gather_v, reduce_scatter_v, all_to_all_v, all_to_all_vc};
    for (size_t i = 0; i < LENGTH(collectives); i++) {
        for (size_t j = 0; j < LENGTH(COUNTS); j++) collectives[i](me, COUNTS[j]);
    }
}

TEST(among_processes) { on_joined_processes(3, every_collective); }

TEST(among_threads) { on_joined_threads(4, every_collective); }

TEST(on_one_rank) { on_joined_threads(1, every_collective); }

TEST(on_heap_memory) {
    uses_heap = true;
    on_joined_processes(2, every_collective);
}

static void overwrite_the_counts(Rank *me) {
    uint64_t counts[] = {2, 3}, places[] = {3, 0};
    int32_t *in = numbers(me->id, 3), *out = blank(5);
    aclrtEvent gate = hold(me->stream);
    OK(HcclAllGatherV(in, counts[me->id], out, counts, places, INT32, me->comm, me->stream));
    memset(counts, 0x7F, sizeof counts);
    memset(places, 0x7F, sizeof places);
    release(gate);
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(has_numbers(out, 3, 1, 0) && has_numbers(out + 3, 2, 0, 0));
}

TEST(count_arrays_may_go_once_the_call_returns) { on_joined_processes(2, overwrite_the_counts); }

static void reach_a_barrier_in_turn(Rank *me) {
    if (me->id == 0) {
        OK(HcclBarrier(me->comm, me->stream));
        FAILS_WITH(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
                   aclrtSynchronizeStreamWithTimeout(me->stream, 50), "");
    }
    meet();
    if (me->id != 0) OK(HcclBarrier(me->comm, me->stream));
    OK(aclrtSynchronizeStreamWithTimeout(me->stream, -1));
}

TEST(a_barrier_holds_the_stream_for_all_ranks) { on_joined_processes(3, reach_a_barrier_in_turn); }

static void use_the_narrowest_and_widest_types(Rank *me) {
    int8_t small = 100;
    finish(me, HcclAllReduce(&small, &small, 1, HCCL_DATA_TYPE_INT8, SUM, me->comm, me->stream));
    EQUAL(small, 200 - 256);
    int32_t *out = blank(9);
    finish(me,
           HcclAllGather(numbers(me->id, 4), out, 1, HCCL_DATA_TYPE_INT128, me->comm, me->stream));
    CHECK(has_numbers(out, 4, 0, 0) && has_numbers(out + 4, 4, 1, 0) && is_blank(out + 8, 1));
    uint64_t wide[2] = {UINT64_MAX, 1};
    finish(me, HcclAllReduce(wide, wide, 1, HCCL_DATA_TYPE_INT128, SUM, me->comm, me->stream));
    CHECK(wide[0] == UINT64_MAX - 1 && wide[1] == 3);
    /* 1 and the largest number, in E4M3 and in E5M2. */
    uint8_t a[2] = {0x38, 0x7e}, b[2] = {0x3c, 0x7b};
    finish(me, HcclAllReduce(a, a, 2, HCCL_DATA_TYPE_FP8E4M3, SUM, me->comm, me->stream));
    finish(me, HcclAllReduce(b, b, 2, HCCL_DATA_TYPE_FP8E5M2, SUM, me->comm, me->stream));
    CHECK(a[0] == 0x40 && a[1] == 0x7e && b[0] == 0x40 && b[1] == 0x7c);
}

TEST(the_narrowest_and_widest_types_overflow_each_in_its_way) {
    on_joined_processes(2, use_the_narrowest_and_widest_types);
}
