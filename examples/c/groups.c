/* One thread drives every rank. Groups keep it from waiting for a rank that it has yet to reach. */

#include <acl/acl.h>
#include <hccl/hccl.h>

#include "check.h"

enum { RANKS = 3 };

int main(void) {
    HcclRootInfo root;
    HcclComm comms[RANKS];
    aclrtStream streams[RANKS];
    CHECK(aclInit(NULL));
    CHECK(HcclGetRootInfo(&root));

    CHECK(HcclGroupStart());
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK(aclrtSetDevice(rank));
        CHECK(aclrtCreateStream(&streams[rank]));
        CHECK(HcclCommInitRootInfo(RANKS, &root, rank, &comms[rank]));
    }
    CHECK(HcclGroupEnd());

    /* Round a ring. Every rank sends first, which only a group makes safe. */
    int32_t sent[RANKS] = {100, 101, 102}, received[RANKS];
    CHECK(HcclGroupStart());
    for (int rank = 0; rank < RANKS; rank++) {
        int next = (rank + 1) % RANKS, last = (rank + RANKS - 1) % RANKS;
        CHECK(HcclSend(&sent[rank], 1, HCCL_DATA_TYPE_INT32, next, comms[rank], streams[rank]));
        CHECK(HcclRecv(&received[rank], 1, HCCL_DATA_TYPE_INT32, last, comms[rank], streams[rank]));
    }
    CHECK(HcclGroupEnd());
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK(aclrtSynchronizeStream(streams[rank]));
        printf("rank %d received %d\n", rank, received[rank]);
    }

    CHECK(HcclGroupStart());
    for (int rank = 0; rank < RANKS; rank++) CHECK(HcclCommDestroy(comms[rank]));
    CHECK(HcclGroupEnd());
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK(aclrtDestroyStream(streams[rank]));
        CHECK(aclrtResetDevice(rank));
    }
    CHECK(aclFinalize());
    return 0;
}
