/* This library, started by `hccl run`. */
#include <acl/acl.h>
#include <hccl/hccl.h>
#include <stdlib.h>

#include "library.h"

#define CHECK(call) ((call) ? fail(#call " has failed") : (void)0)

static const HcclDataType TYPES[] = {
    [F32] = HCCL_DATA_TYPE_FP32, [F16] = HCCL_DATA_TYPE_FP16, [BF16] = HCCL_DATA_TYPE_BFP16};

static HcclComm world;
static aclrtStream stream;

void library_start(void) {
    rank = atoi(getenv("HCCL_RANK"));
    ranks = atoi(getenv("HCCL_RANKS"));
    CHECK(aclInit(NULL));
    CHECK(aclrtSetDevice(0));
    CHECK(aclrtCreateStream(&stream));
}

void library_connect(void) {
    HcclRootInfo *root = shared_memory(sizeof *root);
    if (rank == 0) CHECK(HcclGetRootInfo(root));
    meet();
    CHECK(HcclCommInitRootInfo(ranks, root, rank, &world));
}

void *library_allocate(size_t bytes) {
    void *memory;
    return aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST) ? NULL : memory;
}

static HcclResult queue(const Call *call) {
    void *in = call->input, *out = call->output;
    size_t block = call->block;
    HcclDataType type = TYPES[call->type];
    switch (call->operation) {
    case ALL_REDUCE: return HcclAllReduce(in, out, block * ranks, type, HCCL_REDUCE_SUM, world, stream);
    case ALL_GATHER: return HcclAllGather(in, out, block, type, world, stream);
    case REDUCE_SCATTER: return HcclReduceScatter(in, out, block, type, HCCL_REDUCE_SUM, world, stream);
    case BROADCAST: return HcclBroadcast(in, block * ranks, type, 0, world, stream);
    default: return HcclAlltoAll(in, block, type, out, block, type, world, stream);
    }
}

void library_queue(const Call *call) { CHECK(queue(call)); }

void library_complete(void) { CHECK(aclrtSynchronizeStream(stream)); }

void library_stop(void) {
    CHECK(HcclCommDestroy(world));
    CHECK(aclrtDestroyStream(stream));
    CHECK(aclFinalize());
}
