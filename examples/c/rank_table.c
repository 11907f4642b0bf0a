/* Ranks that find one another through a rank table:
 *
 *     hccl run -n 2 ./rank_table rank_table.json
 */

#include <acl/acl.h>
#include <hccl/hccl.h>

#include "check.h"

int main(int argc, char **argv) {
    const char *number = getenv("RANK");
    if (argc != 2 || number == NULL) {
        fprintf(stderr, "usage: RANK=N %s TABLE\n", argv[0]);
        return EXIT_FAILURE;
    }
    int rank = atoi(number);

    HcclComm comm;
    CHECK(aclInit(NULL));
    CHECK(aclrtSetDevice(rank));
    CHECK(HcclCommInitClusterInfo(argv[1], rank, &comm));

    int64_t seed = rank == 0 ? 2718 : 0;
    CHECK(HcclBroadcast(&seed, 1, HCCL_DATA_TYPE_INT64, 0, comm, NULL));
    CHECK(aclrtSynchronizeStream(NULL));
    printf("rank %d has the seed %lld\n", rank, (long long)seed);

    CHECK(HcclCommDestroy(comm));
    CHECK(aclrtResetDevice(rank));
    CHECK(aclFinalize());
    return 0;
}
