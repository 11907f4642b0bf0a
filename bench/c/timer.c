/* timer SHARED_FILE OPERATION TYPE MEMORY PATTERN BYTES...
 *
 * Prints "BYTES MICROSECONDS MEETING" for each size: the slowest rank's median time for a call, and
 * the time that the ranks take to meet, which tells how far apart their cores lie.
 *
 * With the pattern `read`, the time includes reading the output. With `burst`, several calls are
 * queued before one completion, and share its time. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "library.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { UNTIMED = 3, FEWEST = 7, MOST = 2000, MOST_IF_OVERSUBSCRIBED = 15, MEETINGS = 40 };
enum { CALLS_IN_BURST = 8, FIRST_SIZE = 6 };
typedef enum { SINGLE, READ, BURST } Pattern;
/* Each size moves about this much. */
static const size_t TRAFFIC = 128 << 20;

static const char *const OPERATIONS[] = {"AllReduce", "AllGather", "ReduceScatter", "Broadcast",
                                         "AlltoAll"};
static const char *const TYPES[] = {"f32", "f16", "bf16"};
static const char *const PATTERNS[] = {"single", "read", "burst"};

int rank, ranks;
static int shared_file;
static bool is_oversubscribed;
static atomic_long *arrivals;
static double *medians;

void fail(const char *what) {
    fprintf(stderr, "timer: rank %d: %s\n", rank, what);
    _exit(1);
}

void *shared_memory(size_t bytes) {
    static off_t taken;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shared_file, taken);
    if (memory == MAP_FAILED) fail("cannot map the shared file");
    taken += (bytes / getpagesize() + 1) * getpagesize();
    return memory;
}

void give_way(void) {
    if (is_oversubscribed) sched_yield();
}

void meet(void) {
    static long meetings;
    atomic_fetch_add(arrivals, 1);
    for (meetings++; atomic_load(arrivals) < meetings * ranks;) give_way();
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec * 1e-3;
}

static int compare(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare);
    return values[count / 2];
}

static size_t width(Type type) { return type == F32 ? 4 : 2; }

/* The bits of a whole number up to 256, which every type holds exactly. */
static uint32_t encode(Type type, int number) {
    union { float real; uint32_t bits; } single = {.real = number};
    if (type == F16) return number ? (single.bits >> 13) - ((127 - 15) << 10) : 0;
    return type == BF16 ? single.bits >> 16 : single.bits;
}

static int input_of(int sender, size_t index, size_t turn) {
    return (index + 3 * sender + turn) % 4;
}

static int expected(const Call *call, size_t index, size_t turn) {
    size_t block = call->block, own = rank * block + index % block;
    if (call->operation == BROADCAST) return input_of(0, index, turn);
    if (call->operation == ALL_GATHER) return input_of(index / block, index % block, turn);
    if (call->operation == ALL_TO_ALL) return input_of(index / block, own, turn);
    int sum = 0;
    for (int sender = 0; sender < ranks; sender++)
        sum += input_of(sender, call->operation == ALL_REDUCE ? index : own, turn);
    return sum;
}

/* As a real producer does, which leaves the input in this core's cache. */
static void write_input(const Call *call, size_t turn) {
    size_t count = call->block * (call->operation == ALL_GATHER ? 1 : ranks);
    uint32_t *wide = call->input;
    uint16_t *narrow = call->input;
    if (call->type == F32)
        for (size_t at = 0; at < count; at++) wide[at] = encode(F32, input_of(rank, at, turn));
    else
        for (size_t at = 0; at < count; at++) narrow[at] = encode(call->type, input_of(rank, at, turn));
}

static const void *output_of(const Call *call) {
    return call->operation == BROADCAST ? call->input : call->output;
}

static size_t output_count(const Call *call) {
    return call->block * (call->operation == REDUCE_SCATTER ? 1 : ranks);
}

/* As a real consumer does, which pays for an output that was left outside this core's cache. */
static void read_output(const Call *call) {
    const uint32_t *words = output_of(call);
    size_t count = output_count(call) * width(call->type) / sizeof *words;
    uint32_t sum = 0;
    for (size_t at = 0; at < count; at++) sum += words[at];
    volatile uint32_t kept = sum;
    (void)kept;
}

static void check_output(const Call *call, size_t turn) {
    size_t count = output_count(call);
    const void *output = output_of(call);
    for (size_t at = 0; at < count; at++) {
        uint32_t bits = call->type == F32 ? ((uint32_t *)output)[at] : ((uint16_t *)output)[at];
        if (bits != encode(call->type, expected(call, at, turn))) fail("a result is wrong");
    }
}

static double time_meeting(void) {
    double times[9];
    for (size_t sample = 0; sample < LENGTH(times); sample++) {
        double start = microseconds();
        for (int meeting = 0; meeting < MEETINGS; meeting++) meet();
        times[sample] = (microseconds() - start) / MEETINGS;
    }
    return median(times, LENGTH(times));
}

static double time_call(const Call *call, Pattern pattern) {
    static double times[UNTIMED + MOST];
    int calls = pattern == BURST ? CALLS_IN_BURST : 1;
    size_t most = is_oversubscribed ? MOST_IF_OVERSUBSCRIBED : MOST;
    size_t timed = TRAFFIC / (calls * call->block * ranks * width(call->type));
    timed = timed < FEWEST ? FEWEST : timed < most ? timed : most;
    for (size_t turn = 0; turn < UNTIMED + timed; turn++) {
        write_input(call, turn);
        meet();
        double start = microseconds();
        for (int queued = 0; queued < calls; queued++) library_queue(call);
        library_complete();
        if (pattern == READ) read_output(call);
        times[turn] = (microseconds() - start) / calls;
    }
    check_output(call, UNTIMED + timed - 1);

    medians[rank] = median(times + UNTIMED, timed);
    meet();
    double slowest = 0;
    for (int other = 0; other < ranks; other++)
        slowest = medians[other] > slowest ? medians[other] : slowest;
    return slowest;
}

static size_t index_of(const char *name, const char *const *names, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (strcmp(name, names[index]) == 0) return index;
    fail("an operation, a type or a pattern is unknown");
}

int main(int count, char **words) {
    if (count <= FIRST_SIZE) fail("usage: timer SHARED_FILE OPERATION TYPE MEMORY PATTERN BYTES...");
    library_start();
    if ((shared_file = open(words[1], O_RDWR)) < 0) fail("cannot open the shared file");
    is_oversubscribed = getenv("TIMER_IS_OVERSUBSCRIBED");
    arrivals = shared_memory(sizeof *arrivals);
    medians = shared_memory(ranks * sizeof *medians);
    library_connect();

    Call call = {.operation = index_of(words[2], OPERATIONS, LENGTH(OPERATIONS)),
                 .type = index_of(words[3], TYPES, LENGTH(TYPES))};
    Pattern pattern = index_of(words[5], PATTERNS, LENGTH(PATTERNS));
    size_t least = ranks * width(call.type), room = least;
    for (int word = FIRST_SIZE; word < count; word++)
        room = strtoull(words[word], NULL, 10) > room ? strtoull(words[word], NULL, 10) : room;
    void *(*allocate)(size_t) = strcmp(words[4], "plain") == 0 ? malloc : library_allocate;
    if (!(call.input = allocate(room)) || !(call.output = allocate(room))) fail("out of memory");

    for (int word = FIRST_SIZE; word < count; word++) {
        size_t bytes = strtoull(words[word], NULL, 10);
        call.block = bytes < least ? 1 : bytes / least;
        double before = time_meeting(), time = time_call(&call, pattern), after = time_meeting();
        if (rank == 0) printf("%zu %.3f %.4f\n", bytes, time, (before + after) / 2);
    }
    library_stop();
}
