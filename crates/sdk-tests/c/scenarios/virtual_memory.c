/* Reserved ranges, their backing, activation and symmetric windows. */

#include "../harness/harness.h"

static aclrtPhysicalMemProp properties = {.memAttr = ACL_HBM_MEM_HUGE,
                                          .location = {0, ACL_MEM_LOCATION_TYPE_DEVICE}};

static size_t granule(void) {
    size_t bytes = 0;
    OK(aclrtMemGetAllocationGranularity(&properties, ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM, &bytes));
    CHECK(bytes > 0);
    return bytes;
}

static char *reserve(size_t granules) {
    void *range;
    OK(aclrtReserveMemAddress(&range, granules * granule(), 0, NULL, 1));
    return range;
}

static aclrtDrvMemHandle back(char *address) {
    aclrtDrvMemHandle block = NULL;
    OK(aclrtMallocPhysical(&block, granule(), &properties, 0));
    OK(aclrtMapMem(address, granule(), 0, block, 0));
    return block;
}

TEST(a_block_keeps_its_bytes_when_it_moves) {
    char *range = reserve(2), *second = range + granule();
    aclrtDrvMemHandle block = back(range);
    strcpy(range + 100, "kept");
    OK(aclrtUnmapMem(range));
    OK(aclrtMapMem(second, granule(), 0, block, 0));
    CHECK(strcmp(second + 100, "kept") == 0);
    OK(aclrtUnmapMem(second));
    OK(aclrtFreePhysical(block));
    OK(aclrtReleaseMemAddress(range));
    FAILS(aclrtFreePhysical(block), "");
    FAILS(aclrtReleaseMemAddress(range), "");
}

TEST(mappings_stay_within_their_range_and_apart) {
    char *range = reserve(3), *second = range + granule();
    aclrtDrvMemHandle block = back(range);
    FAILS(aclrtMapMem(range, granule(), 0, block, 0), "");
    FAILS(aclrtMapMem(second + 1, granule(), 0, block, 0), "");
    FAILS(aclrtMapMem(second, 2 * granule(), 0, block, 0), "");
    FAILS(aclrtMapMem(range + 3 * granule(), granule(), 0, block, 0), "");
    FAILS(aclrtMapMem(second, granule(), 0, &block, 0), "");
    FAILS(aclrtUnmapMem(second), "");
    FAILS(aclrtUnmapMem(range + 4096), "");
    FAILS(aclrtReleaseMemAddress(range), "");
    OK(aclrtUnmapMem(range));
    OK(aclrtReleaseMemAddress(range));
}

static void reduce_across_a_join(Rank *me) {
    enum { COUNT = 300000 };
    char *range = reserve(2), *second = range + granule();
    OK(HcclCommSetMemoryRange(me->comm, range, 2 * granule(), 0, 0));
    /* Backed in reverse, so that the two halves are not neighbours behind the scenes. */
    OK(HcclCommActivateCommMemory(me->comm, second, granule(), 0, back(second), 0));
    OK(HcclCommActivateCommMemory(me->comm, range, granule(), 0, back(range), 0));

    int32_t *buffer = (int32_t *)second - COUNT / 3;
    OK(aclrtMemcpy(buffer, 4 * COUNT, numbers(me->id, COUNT), 4 * COUNT, ACL_MEMCPY_DEFAULT));
    OK(HcclAllReduce(buffer, buffer, COUNT, INT32, SUM, me->comm, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(has_sums(buffer, COUNT, me->size, 0));

    OK(HcclCommDeactivateCommMemory(me->comm, range));
    OK(HcclCommDeactivateCommMemory(me->comm, second));
    OK(HcclCommUnsetMemoryRange(me->comm, range));
}

TEST(a_buffer_may_span_active_blocks) { on_joined_processes(3, reduce_across_a_join); }

TEST(activation_keeps_its_rules) {
    HcclComm comm = alone().comm;
    char *range = reserve(2), *second = range + granule();
    aclrtDrvMemHandle block = back(range);
    FAILS(HcclCommActivateCommMemory(comm, range, granule(), 0, block, 0), "");
    FAILS(HcclCommUnsetMemoryRange(comm, range), "");
    OK(HcclCommSetMemoryRange(comm, range, 2 * granule(), 0, 0));
    FAILS(HcclCommSetMemoryRange(comm, second, granule(), 0, 0), "");
    FAILS(HcclCommActivateCommMemory(comm, second, granule(), 0, block, 0), "");
    OK(HcclCommActivateCommMemory(comm, range, granule(), 0, block, 0));
    FAILS(HcclCommActivateCommMemory(comm, range, granule(), 0, block, 0), "");
    FAILS(HcclCommDeactivateCommMemory(comm, range + 4096), "");
    FAILS(HcclCommUnsetMemoryRange(comm, range), "");
    OK(HcclCommDeactivateCommMemory(comm, range));
    OK(HcclCommUnsetMemoryRange(comm, range));
}

TEST(a_window_covers_its_whole_mapping) {
    HcclComm comm = alone().comm;
    char *range = reserve(2);
    HcclCommSymWindow window, found;
    size_t offset;
    FAILS(HcclCommSymWinRegister(comm, range, 64, &window, 1), "");
    back(range);
    FAILS(HcclCommSymWinRegister(comm, range, 0, &window, 1), "");
    FAILS(HcclCommSymWinRegister(comm, range, granule() + 1, &window, 1), "");
    OK(HcclCommSymWinRegister(comm, range, 64, &window, 1));
    OK(HcclCommSymWinGet(comm, range + 5000, granule() - 5000, &found, &offset));
    CHECK(found == window && offset == 5000);
    FAILS(HcclCommSymWinGet(comm, range + 5000, granule() - 4999, &found, &offset), "");
    FAILS(HcclCommSymWinGet(comm, range, 0, &found, &offset), "");
    OK(HcclCommSymWinDeregister(window));
    FAILS(HcclCommSymWinGet(comm, range, 1, &found, &offset), "");
    FAILS(HcclCommSymWinDeregister(window), "");
}

static void exceed_the_window_limit(Rank *me) {
    const size_t bytes = (1 << 30) + granule();
    HcclCommConfig config = unset_config();
    config.hcclSymWinMaxMemSizePerRank = 1;
    OK(join(me, &config));
    char *range = reserve(bytes / granule());
    aclrtDrvMemHandle block;
    HcclCommSymWindow window;
    OK(aclrtMallocPhysical(&block, bytes, &properties, 0));
    OK(aclrtMapMem(range, bytes, 0, block, 0));
    FAILS(HcclCommSymWinRegister(me->comm, range, bytes, &window, 1),
          "hcclSymWinMaxMemSizePerRank");
}

TEST(a_window_keeps_within_the_configured_limit) { on_threads(1, exceed_the_window_limit); }
