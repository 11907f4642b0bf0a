/* What the scenarios share. The program runs the one scenario that its argument names. */
#ifndef HARNESS_H
#define HARNESS_H

#include <acl/acl.h>
#include <acl/acl_prof.h>
#include <hccl/hccl.h>
#include <hccl/hccl_rs.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define INT32 HCCL_DATA_TYPE_INT32
#define SUM HCCL_REDUCE_SUM

/* ---- main.c ---- */

void enrol(const char *name, void (*run)(void));

/* A program that a Rust test starts and judges. */
#define SCENARIO(name)                                                                  \
    static void name(void);                                                             \
    __attribute__((constructor)) static void enrol_##name(void) { enrol(#name, name); } \
    static void name(void)

/* A scenario that judges itself, in an empty folder. build.rs makes a Rust test of it. */
#define TEST(name) SCENARIO(name)
/* The same, but it also runs with each of its processes on a server of its own. */
#define TEST_ON_SERVERS_TOO(name) SCENARIO(name)
/* It runs only that way. */
#define TEST_ON_SERVERS(name) SCENARIO(name)

/* ---- checks.c ---- */

#define TEXT(number) #number
#define AT(line, what) __FILE__ ":" TEXT(line) ": " what

enum { ANY_CODE = -1 };
void check(bool holds, const char *place);
void check_equal(long long found, long long expected, const char *place);
void check_message(int code, int expected, const char *words, const char *place);
void check_failure(int code, int expected, const char *words, const char *place);
/* Waits until some rank has printed a stall warning with these words, and accounts for it. */
void await_warning(const char *words);
int or_synchronize(int code, aclrtStream stream);

#define CHECK(condition) check(condition, AT(__LINE__, #condition))
#define EQUAL(found, expected) check_equal(found, expected, AT(__LINE__, #found))
#define OK(call) check_equal(call, 0, AT(__LINE__, #call))

/* The call fails with a new message that has these words, and which the library prints once. */
#define FAILS_WITH(code, call, words) check_failure(call, code, words, AT(__LINE__, #call))
/* The same, where HCCL leaves the code open. */
#define FAILS(call, words) FAILS_WITH(ANY_CODE, call, words)

/* For failures that ranks meet in no fixed order, and so print in none. It comes first. */
void print_no_errors(void);
/* As FAILS_WITH, after that. */
#define FAILS_QUIETLY(code, call, words) check_message(call, code, words, AT(__LINE__, #call))

/* Waits for another thread or process, for long enough that only a fault runs out of time. */
#define EVENTUALLY(condition)                       \
    for (int tries = 0; !(condition); usleep(1000)) \
    check(++tries < 30000, AT(__LINE__, "eventually " #condition))

/* ---- ranks.c ---- */

enum { MAX_RANKS = 4 };

typedef struct {
    uint32_t id, size;
    HcclComm comm;
    aclrtStream stream;
} Rank;

typedef void Body(Rank *me);

/* Each rank has device `id`. Processes are forked, so they come before any use of the library. */
void on_processes(uint32_t size, Body *body);
void on_threads(uint32_t size, Body *body);
/* As above, but the body gets a communicator and a stream. */
void on_joined_processes(uint32_t size, Body *body);
void on_joined_threads(uint32_t size, Body *body);

/* For ranks that are processes. After a SIGKILL the others must exit rather than return. */
void signal_rank(uint32_t id, int signal);

/* Waits for all ranks, without the library. */
void meet(void);
/* A new root info from the last rank. All ranks call this. */
HcclRootInfo shared_root(const Rank *me);
/* Makes `me->comm`, with a config unless that is null. */
HcclResult join(Rank *me, const HcclCommConfig *config);
/* The only rank of a new communicator. */
Rank alone(void);
HcclCommConfig unset_config(void);

/* ---- data.c ---- */

/* Whether the buffers below come from the C heap instead of the runtime. None is ever freed. */
extern bool uses_heap;

int32_t number(uint32_t owner, size_t index);
int32_t *numbers(uint32_t owner, size_t count);
int32_t *blank(size_t count);
bool is_blank(const int32_t *buffer, size_t count);
/* Whether the buffer has `owner`'s numbers, or the sums of all ranks' numbers, from `first` on. */
bool has_numbers(const int32_t *buffer, size_t count, uint32_t owner, size_t first);
bool has_sums(const int32_t *buffer, size_t count, uint32_t ranks, size_t first);
/* Shows that the rank's communicator works. */
void check_all_reduce(Rank *me);
/* A copy of the bytes, after which any access crashes. */
void *before_guard_page(const void *bytes, size_t size);

/* ---- gate.c ---- */

/* Holds up the stream until `release`. */
aclrtEvent hold(aclrtStream stream);
void release(aclrtEvent gate);
bool is_idle(aclrtStream stream);

#endif
