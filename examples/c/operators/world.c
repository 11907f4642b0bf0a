#define _POSIX_C_SOURCE 200809L
#include "world.h"

#include <sys/wait.h>
#include <unistd.h>

#include "../check.h"

int run_ranks(int argc, char **argv, void (*body)(const World *)) {
    World world = {.size = argc > 1 ? atoi(argv[1]) : 2};
    HcclRootInfo root;
    CHECK(world.size < 1 || world.size > 16);
    CHECK(HcclGetRootInfo(&root));
    for (; world.rank < world.size; world.rank++) {
        pid_t child = fork();
        CHECK(child < 0);
        if (child > 0) continue;
        CHECK(aclInit(NULL));
        CHECK(aclrtSetDevice(world.rank));
        CHECK(aclrtCreateStream(&world.stream));
        CHECK(HcclCommInitRootInfo(world.size, &root, world.rank, &world.comm));
        body(&world);
        CHECK(HcclCommDestroy(world.comm));
        CHECK(aclrtDestroyStream(world.stream));
        exit(EXIT_SUCCESS);
    }
    int failures = 0;
    for (int status; wait(&status) > 0;) failures += status != 0;
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

void *allocate(uint64_t bytes) {
    void *memory;
    CHECK(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    return memory;
}
