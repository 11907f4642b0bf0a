/* `demo RANKS` passes data down the ranks and gathers it, and checks every element. */

#include "../check.h"
#include "operators.h"
#include "world.h"

static uint32_t element(uint32_t rank, uint64_t index) { return 16 * index + rank; }

static void pass_down(const World *world, uint64_t count) {
    uint64_t bytes = count * sizeof(uint32_t);
    uint32_t *data = allocate(bytes), rank = world->rank, next = rank + 1;
    for (uint64_t i = 0; i < count; i++) data[i] = element(rank, i);
    if (rank > 0) CHECK(custom_recv(data, bytes, rank - 1, world->comm, world->stream));
    if (next < world->size) CHECK(custom_send(data, bytes, next, world->comm, world->stream));
    CHECK(aclrtSynchronizeStream(world->stream));
    for (uint64_t i = 0; i < count; i++) CHECK(data[i] != element(0, i));
}

static void gather(const World *world, uint64_t count) {
    uint64_t bytes = count * sizeof(uint32_t);
    uint32_t *mine = allocate(bytes), *all = allocate(bytes * world->size);
    for (uint64_t i = 0; i < count; i++) mine[i] = element(world->rank, i);
    CHECK(custom_all_gather(mine, all, bytes, world->comm, world->stream));
    CHECK(aclrtSynchronizeStream(world->stream));
    for (uint64_t i = 0; i < count * world->size; i++) {
        CHECK(all[i] != element(i / count, i % count));
    }
}

static void demonstrate(const World *world) {
    for (uint64_t count = 1; count <= 1000000; count *= 1000) {
        pass_down(world, count);
        gather(world, count);
    }
    printf("rank %u has received and gathered\n", world->rank);
}

int main(int argc, char **argv) { return run_ranks(argc, argv, demonstrate); }
