/* What timer.c asks of a library. Each other file here gives it for one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALL_TO_ALL } Operation;
typedef enum { F32, F16, BF16 } Type;

/* The longer of a call's buffers has a block for each rank. A Broadcast from rank 0 uses `input`. */
typedef struct {
    Operation operation;
    Type type;
    void *input, *output;
    size_t block;
} Call;

/* Sets `rank` and `ranks`. */
void library_start(void);
/* Runs once the ranks can meet. */
void library_connect(void);
void *library_allocate(size_t bytes);
void library_queue(const Call *call);
/* Returns when all queued calls are complete. */
void library_complete(void);
void library_stop(void);

/* What timer.c gives in return. */
extern int rank, ranks;
/* Zeroed memory that all ranks share. They get the same by asking in the same order. */
void *shared_memory(size_t bytes);
/* A barrier that does not use the library. */
void meet(void);
/* Call it in each turn of a spinning wait. */
void give_way(void);
_Noreturn void fail(const char *what);
