#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "harness.h"

static struct {
    pthread_barrier_t barrier;
    HcclRootInfo root;
    pid_t processes[MAX_RANKS];
    _Atomic pid_t killed;
} *board;

static Body *rank_body, *joined_body;

static void prepare(uint32_t size, Body *body) {
    CHECK(size <= MAX_RANKS);
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
    pthread_barrierattr_t shared;
    OK(pthread_barrierattr_init(&shared));
    OK(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
    OK(pthread_barrier_init(&board->barrier, &shared, size));
    rank_body = body;
}

static void *run_rank(void *rank) {
    Rank *me = rank;
    OK(aclrtSetDevice(me->id));
    rank_body(me);
    meet();
    return NULL;
}

/* The variable SERVER_n, if it is set, names a process on rank n's server. */
static void enter_server(uint32_t id) {
    char text[64];
    snprintf(text, sizeof text, "SERVER_%u", id);
    const char *resident = getenv(text), *kinds[] = {"net", "uts"};
    for (size_t kind = 0; resident != NULL && kind < LENGTH(kinds); kind++) {
        snprintf(text, sizeof text, "/proc/%s/ns/%s", resident, kinds[kind]);
        int file = open(text, O_RDONLY);
        OK(setns(file, 0));
        OK(close(file));
    }
}

void on_processes(uint32_t size, Body *body) {
    prepare(size, body);
    for (uint32_t id = 0; id < size; id++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0) {
            OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
            board->processes[id] = getpid();
            enter_server(id);
            run_rank(&(Rank){.id = id, .size = size});
            exit(0);
        }
    }
    for (int status, child; (child = wait(&status)) > 0;)
        EQUAL(status, child == board->killed ? SIGKILL : 0);
}

void signal_rank(uint32_t id, int signal) {
    if (signal == SIGKILL) board->killed = board->processes[id];
    OK(kill(board->processes[id], signal));
}

void on_threads(uint32_t size, Body *body) {
    pthread_t threads[MAX_RANKS];
    Rank ranks[MAX_RANKS];
    prepare(size, body);
    for (uint32_t id = 0; id < size; id++) {
        ranks[id] = (Rank){.id = id, .size = size};
        OK(pthread_create(&threads[id], NULL, run_rank, &ranks[id]));
    }
    for (uint32_t id = 0; id < size; id++) OK(pthread_join(threads[id], NULL));
}

static void run_joined(Rank *me) {
    OK(join(me, NULL));
    joined_body(me);
    OK(HcclCommDestroy(me->comm));
    OK(aclrtDestroyStream(me->stream));
}

void on_joined_processes(uint32_t size, Body *body) {
    joined_body = body;
    on_processes(size, run_joined);
}

void on_joined_threads(uint32_t size, Body *body) {
    joined_body = body;
    on_threads(size, run_joined);
}

void meet(void) { pthread_barrier_wait(&board->barrier); }

HcclRootInfo shared_root(const Rank *me) {
    if (me->id == me->size - 1) OK(HcclGetRootInfo(&board->root));
    meet();
    HcclRootInfo root = board->root;
    meet();
    return root;
}

HcclResult join(Rank *me, const HcclCommConfig *config) {
    if (me->stream == NULL) OK(aclrtCreateStream(&me->stream));
    HcclRootInfo root = shared_root(me);
    return config ? HcclCommInitRootInfoConfig(me->size, &root, me->id, config, &me->comm)
                  : HcclCommInitRootInfo(me->size, &root, me->id, &me->comm);
}

Rank alone(void) {
    Rank me = {.size = 1};
    HcclRootInfo root;
    OK(HcclGetRootInfo(&root));
    OK(HcclCommInitRootInfo(1, &root, 0, &me.comm));
    OK(aclrtCreateStream(&me.stream));
    return me;
}

HcclCommConfig unset_config(void) {
    HcclCommConfig config;
    memset(&config, 0x5A, sizeof config);
    HcclCommConfigInit(&config);
    return config;
}
