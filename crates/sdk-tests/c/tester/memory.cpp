#include "tester.h"

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static void *after(void *start, size_t bytes) { return static_cast<char *>(start) + bytes; }

Buffers::Buffers(const Job &job, size_t send_bytes, size_t receive_bytes)
    : job(job),
      properties{ACL_MEM_HANDLE_TYPE_NONE,
                 ACL_MEM_ALLOCATION_TYPE_PINNED,
                 aclrtMemAttr::ACL_HBM_MEM_HUGE,
                 {static_cast<uint32_t>(job.device), ACL_MEM_LOCATION_TYPE_DEVICE},
                 0} {
    if (job.options.zero_copy) {
        map_zero_copy(send_bytes, receive_bytes);
    } else if (job.options.symmetric) {
        map_window(send_bytes, receive_bytes);
    } else {
        MUST(aclrtMalloc(&send, send_bytes, ACL_MEM_MALLOC_HUGE_ONLY));
        MUST(aclrtMalloc(&receive, receive_bytes, ACL_MEM_MALLOC_HUGE_ONLY));
    }
}

aclrtDrvMemHandle Buffers::map(size_t offset, size_t bytes) {
    aclrtDrvMemHandle block = nullptr;
    MUST(aclrtMallocPhysical(&block, bytes, &properties, 0));
    require(block != nullptr, "a physical handle");
    MUST(aclrtMapMem(after(range, offset), bytes, 0, block, 0));
    blocks.push_back(block);
    return block;
}

// Block after block in one range, so that large buffers cross the joins.
void Buffers::map_zero_copy(size_t send_bytes, size_t receive_bytes) {
    MUST(aclrtMemGetAllocationGranularity(&properties, ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM,
                                          &granule));
    size_t split = round_up(send_bytes, granule), bytes = split + round_up(receive_bytes, granule);
    size_t available, total;
    MUST(aclrtGetMemInfo(ACL_HBM_MEM_HUGE, &available, &total));
    require(available >= bytes, "enough free memory");
    MUST(aclrtReserveMemAddress(&range, bytes, 0, nullptr, 1));
    MUST(HcclCommSetMemoryRange(job.comm, range, bytes, 0, 0));
    for (size_t offset = 0; offset < bytes; offset += granule) {
        aclrtDrvMemHandle block = map(offset, granule);
        MUST(HcclCommActivateCommMemory(job.comm, after(range, offset), granule, 0, block, 0));
    }
    send = range;
    receive = after(range, split);
}

// One mapping, with the receive buffer straight after the send buffer.
void Buffers::map_window(size_t send_bytes, size_t receive_bytes) {
    int32_t device = -1;
    MUST(aclrtGetDevice(&device));
    require(device == job.device, "the device that was set");
    MUST(aclrtMemGetAllocationGranularity(&properties, ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED,
                                          &granule));
    size_t bytes = round_up(send_bytes + receive_bytes, granule);
    MUST(aclrtReserveMemAddress(&range, bytes, 0, nullptr, 1));
    map(0, bytes);
    MUST(HcclCommSymWinRegister(job.comm, range, send_bytes + receive_bytes, &window, 1));
    send = range;
    receive = after(range, send_bytes);
}

Buffers::~Buffers() {
    if (range == nullptr) {
        MUST(aclrtFree(send));
        MUST(aclrtFree(receive));
        return;
    }
    if (job.options.symmetric) MUST(HcclCommSymWinDeregister(window));
    for (size_t i = 0; i < blocks.size(); i++) {
        void *start = after(range, i * granule);
        if (job.options.zero_copy) MUST(HcclCommDeactivateCommMemory(job.comm, start));
        MUST(aclrtUnmapMem(start));
        MUST(aclrtFreePhysical(blocks[i]));
    }
    if (job.options.zero_copy) MUST(HcclCommUnsetMemoryRange(job.comm, range));
    MUST(aclrtReleaseMemAddress(range));
}
