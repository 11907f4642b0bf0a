/* A communicator with settings of its own, which beat the HCCL_* variables. */

#include <hccl/hccl.h>

#include "check.h"

int main(void) {
    HcclCommConfig config;
    HcclCommConfigInit(&config);
    config.hcclDeterministic = 2; /* Every reduction is the left fold in rank order. */
    config.hcclExecTimeOut = 60;
    snprintf(config.hcclCommName, sizeof config.hcclCommName, "gradients");

    HcclRootInfo root;
    HcclComm comm;
    CHECK(HcclGetRootInfo(&root));
    CHECK(HcclCommInitRootInfoConfig(1, &root, 0, &config, &comm));

    /* Another part of the program can find it by that name. */
    HcclComm found;
    uint32_t ranks;
    CHECK(HcclCommGetHandleWithName("gradients", &found));
    CHECK(HcclGetRankSize(found, &ranks));
    printf("gradients has %u rank\n", ranks);

    CHECK(HcclCommDestroy(comm));
    return 0;
}
