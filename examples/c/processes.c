/* Two processes. The parent makes the root info, and a pipe carries it to the child, as MPI or a
 * key-value store would in a larger job. */

#define _POSIX_C_SOURCE 200809L
#include <acl/acl.h>
#include <hccl/hccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static void share_root_info(int rank, const int ends[2], HcclRootInfo *root) {
    FILE *channel = rank == 0 ? fdopen(ends[1], "w") : fdopen(ends[0], "r");
    CHECK(channel == NULL);
    CHECK(close(ends[rank]));
    if (rank == 0) {
        CHECK(HcclGetRootInfo(root));
        CHECK(fwrite(root, sizeof *root, 1, channel) != 1);
    } else {
        CHECK(fread(root, sizeof *root, 1, channel) != 1);
    }
    CHECK(fclose(channel));
}

int main(void) {
    int ends[2];
    CHECK(pipe(ends));
    pid_t child = fork();
    CHECK(child < 0);
    int rank = child == 0 ? 1 : 0;

    HcclRootInfo root;
    HcclComm comm;
    CHECK(aclInit(NULL));
    CHECK(aclrtSetDevice(rank));
    share_root_info(rank, ends, &root);
    CHECK(HcclCommInitRootInfo(2, &root, rank, &comm));

    /* Here any memory can be a buffer. A null stream is the device's default stream. */
    int32_t mine = 10 + rank, all[2];
    CHECK(HcclAllGather(&mine, all, 1, HCCL_DATA_TYPE_INT32, comm, NULL));
    CHECK(aclrtSynchronizeStream(NULL));
    printf("rank %d gathered %d and %d\n", rank, all[0], all[1]);

    CHECK(HcclCommDestroy(comm));
    CHECK(aclrtResetDevice(rank));
    CHECK(aclFinalize());

    int status = 0;
    CHECK(rank == 0 && waitpid(child, &status, 0) != child);
    return status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
