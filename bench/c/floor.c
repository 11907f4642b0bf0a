/* No library: only the loads, stores and flags of two ranks that map each other's `float` buffers.
 * `hccl run` starts it. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

/* A cache line that says how far its rank has got, and can bring a short input along. */
typedef struct {
    _Alignas(128) atomic_long step;
    float input[14];
} Signal;

/* By the step's parity and by rank. */
static Signal (*signals)[2];
static const float *peers_input;

void library_start(void) {
    rank = atoi(getenv("HCCL_RANK"));
    ranks = atoi(getenv("HCCL_RANKS"));
    if (ranks != 2) fail("the floor needs two ranks");
}

void library_connect(void) { signals = shared_memory(2 * sizeof *signals); }

/* The input comes first. */
void *library_allocate(size_t bytes) {
    float *both[2];
    for (int owner = 0; owner < 2; owner++) both[owner] = shared_memory(bytes);
    if (!peers_input) peers_input = both[1 - rank];
    return both[rank];
}

static const float *swap_signals(const float *input, size_t bytes) {
    static long step;
    Signal *own = &signals[++step % 2][rank], *peers = &signals[step % 2][1 - rank];
    memcpy(own->input, input, bytes);
    atomic_store_explicit(&own->step, step, memory_order_release);
    while (atomic_load_explicit(&peers->step, memory_order_acquire) < step) give_way();
    return peers->input;
}

static void sum(float *restrict out, const float *ours, const float *theirs, size_t count) {
    while (count--) *out++ = *ours++ + *theirs++;
}

void library_queue(const Call *call) {
    float *ours = call->input, *out = call->output;
    size_t block = call->block, own = rank * block, bytes = block * sizeof(float);
    size_t input_bytes = call->operation == ALL_GATHER ? bytes : 2 * bytes;
    bool is_short = input_bytes <= sizeof signals[0]->input;
    const float *brought = swap_signals(ours, is_short ? input_bytes : 0);
    const float *theirs = is_short ? brought : peers_input;
    size_t from = call->operation == ALL_GATHER ? 0 : own;
    switch (call->operation) {
    case ALL_REDUCE: sum(out, ours, theirs, 2 * block); break;
    case REDUCE_SCATTER: sum(out, ours + own, theirs + own, block); break;
    case BROADCAST:
        if (rank == 1) memcpy(ours, theirs, 2 * bytes);
        break;
    default:
        memcpy(out + own, ours + from, bytes);
        memcpy(out + (block - own), theirs + from, bytes);
    }
    if (!is_short) swap_signals(ours, 0);
}

void library_complete(void) {}

void library_stop(void) {}
