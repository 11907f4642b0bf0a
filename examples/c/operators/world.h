/* A job of several processes on this machine. */
#ifndef EXAMPLES_WORLD_H
#define EXAMPLES_WORLD_H

#include <hccl/hccl.h>

typedef struct {
    uint32_t rank, size;
    HcclComm comm;
    aclrtStream stream;
} World;

/* Runs `body` in as many processes as the first argument says, or two. Returns an exit status. */
int run_ranks(int argc, char **argv, void (*body)(const World *));

/* Runtime memory, which is left to the process's end. */
void *allocate(uint64_t bytes);

#endif
