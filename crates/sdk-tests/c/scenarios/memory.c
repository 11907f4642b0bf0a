/* Allocation, copies and fills. */

#include "../harness/harness.h"

TEST(every_policy_gives_usable_memory) {
    const int policies[] = {0, 1, 2, 3, 4, 5, 6, 7, ACL_MEM_TYPE_HIGH_BAND_WIDTH | 1};
    for (size_t i = 0; i < LENGTH(policies); i++) {
        void *byte, *aligned;
        OK(aclrtMalloc(&byte, 1, policies[i]));
        OK(aclrtMallocAlign32(&aligned, 33, policies[i]));
        CHECK(byte != aligned && (uintptr_t)aligned % 32 == 0);
        OK(aclrtMemset(byte, 1, 7, 1));
        EQUAL(*(char *)byte, 7);
        OK(aclrtFree(byte));
        OK(aclrtFree(aligned));
    }
}

TEST(bad_allocations_and_frees_are_refused) {
    char *block;
    void *other;
    FAILS(aclrtMalloc(&other, 0, ACL_MEM_MALLOC_HUGE_FIRST), "");
    FAILS_WITH(ACL_ERROR_RT_MEMORY_ALLOCATION, aclrtMalloc(&other, 1ull << 60, 0), "");
    FAILS_WITH(ACL_ERROR_RT_MEMORY_ALLOCATION, aclrtMallocHost(&other, SIZE_MAX), "");
    OK(aclrtMalloc((void **)&block, 1024, ACL_MEM_MALLOC_HUGE_FIRST));
    FAILS(aclrtFree(block + 512), "");
    FAILS(aclrtFree(&other), "");
    FAILS(aclrtFreeHost(&other), "");
    OK(aclrtFree(block));
    FAILS(aclrtFree(block), "");
}

TEST(copies_go_by_their_pointers_and_keep_within_the_target) {
    static const char text[] = "abcdefgh";
    char *host, *device = (char *)blank(4);
    OK(aclrtMallocHost((void **)&host, 16));
    for (int kind = ACL_MEMCPY_HOST_TO_HOST; kind <= ACL_MEMCPY_DEFAULT; kind++) {
        OK(aclrtMemset(host, 16, 0, 16));
        OK(aclrtMemcpy(device + 1, 15, text + kind, 3, kind));
        OK(aclrtMemcpy(host + 5, 3, device + 1, 3, kind));
        CHECK(host[4] == 0 && memcmp(host + 5, text + kind, 3) == 0 && host[8] == 0);
    }
    FAILS(aclrtMemcpy(host, 2, text, 3, ACL_MEMCPY_DEFAULT), "");
    FAILS(aclrtMemcpyAsync(host, 2, text, 3, ACL_MEMCPY_DEFAULT, NULL), "");
    FAILS(aclrtMemset(host, 2, 1, 3), "");
    FAILS(aclrtMemsetAsync(host, 2, 1, 3, NULL), "");
    OK(aclrtSynchronizeStream(NULL));
    EQUAL(host[0], 0);
    OK(aclrtFreeHost(host));
}

TEST(queued_copies_and_fills_keep_their_order) {
    enum { COUNT = 1 << 20, BYTES = 4 * COUNT };
    int32_t *first = numbers(3, COUNT), *second = blank(COUNT);
    aclrtEvent gate = hold(NULL);
    OK(aclrtMemcpyAsync(second, BYTES, first, BYTES, ACL_MEMCPY_DEVICE_TO_DEVICE, NULL));
    OK(aclrtMemsetAsync(first, BYTES, 0xFF, BYTES, NULL));
    CHECK(is_blank(second, COUNT));
    release(gate);
    OK(aclrtSynchronizeStream(NULL));
    CHECK(has_numbers(second, COUNT, 3, 0) && is_blank(first, COUNT));
}

TEST(memory_information_is_the_host_s) {
    size_t available = 0, total = 0;
    OK(aclrtGetMemInfo(ACL_HBM_MEM, &available, &total));
    CHECK(0 < available && available <= total);
    CHECK(total <= (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

/* No rank waits for the others before it spoils its input and frees it. */
static void free_at_once(Rank *me) {
    for (uint32_t round = 0; round < 60; round++) {
        size_t count = (size_t)1 << round % 20;
        int32_t *in = numbers(me->id + round, count), *out = blank(count);
        uint32_t root = round % me->size;
        OK(HcclBroadcast(me->id == root ? in : out, count, INT32, root, me->comm, me->stream));
        OK(aclrtSynchronizeStream(me->stream));
        OK(aclrtMemset(in, 4 * count, 0, 4 * count));
        OK(aclrtFree(in));
        CHECK(me->id == root || has_numbers(out, count, root + round, 0));
        OK(aclrtFree(out));
    }
}

TEST(a_buffer_may_be_freed_right_after_the_local_stream) { on_joined_processes(3, free_at_once); }

TEST(blocks_that_are_freed_behind_a_busy_stream_last_until_it_has_passed) {
    enum { BLOCKS = 20000 };
    static int32_t *blocks[BLOCKS];
    for (uint32_t i = 0; i < BLOCKS; i++) blocks[i] = numbers(i, 4);
    aclrtEvent gate = hold(NULL);
    for (uint32_t i = 0; i < BLOCKS; i++) OK(aclrtFree(blocks[i]));
    for (uint32_t i = 0; i < BLOCKS; i++) CHECK(has_numbers(blocks[i], 4, i, 0));
    release(gate);
    OK(aclrtSynchronizeStream(NULL));
    for (uint32_t i = 0; i < BLOCKS; i++) CHECK(blank(4) == blocks[i]);
}

TEST(the_free_memory_takes_in_blocks_that_a_stream_has_passed) {
    size_t free_bytes, total_bytes;
    int32_t *block = blank(4);
    aclrtEvent gate = hold(NULL);
    OK(aclrtFree(block));
    release(gate);
    OK(aclrtSynchronizeStream(NULL));
    OK(aclrtGetMemInfo(ACL_HBM_MEM, &free_bytes, &total_bytes));
    FAILS(aclrtMemset(block, 1, 1, 1), "was freed");
}
