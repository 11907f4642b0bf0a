/* Pointers into peers' windows, and what becomes of them. */

#include <sys/mman.h>
#include <sys/wait.h>

#include "../harness/harness.h"

enum { COUNT = 3000, BYTES = 4 * COUNT };

static HcclCommSymWindow register_window(const Rank *me, void *start) {
    HcclCommSymWindow window;
    OK(HcclCommSymWinRegister(me->comm, start, BYTES, &window, 1));
    return window;
}

static int32_t *reach(HcclCommSymWindow window, size_t offset, uint32_t rank) {
    void *pointer = NULL;
    OK(HcclSymWinGetPeerPointer(window, offset, rank, &pointer));
    return pointer;
}

static void scribble(int32_t *target) {
    memset(target, 0x5A, BYTES);
    EQUAL(((volatile int32_t *)target)[COUNT - 1], 0x5A5A5A5A);
}

static bool is_left_out_of_dumps(const void *pointer) {
    FILE *file = fopen("/proc/self/smaps", "r");
    char line[4096];
    bool is_there = false, is_left_out = false;
    CHECK(file != NULL);
    for (unsigned long start, end; fgets(line, sizeof line, file);) {
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2) {
            is_there = start <= (uintptr_t)pointer && (uintptr_t)pointer < end;
        }
        if (is_there && strncmp(line, "VmFlags:", 8) == 0) is_left_out = strstr(line, " dd");
    }
    fclose(file);
    return is_left_out;
}

static void use_and_outlive(Rank *me) {
    const uint32_t next = (me->id + 1) % me->size, last = (me->id + me->size - 1) % me->size;
    /* They share the window's first and last pages, and shift it differently on each rank. */
    int32_t *before = blank(50 + 100 * me->id), *own = numbers(me->id, COUNT), *after = blank(50);
    HcclCommSymWindow window = register_window(me, own);
    int32_t *theirs = reach(window, 0, next);
    void *pointer;
    CHECK(has_numbers(theirs, COUNT, next, 0));
    CHECK(reach(window, 40, next) == theirs + 10 && reach(window, 40, me->id) == own + 10);
    FAILS(HcclSymWinGetPeerPointer(window, BYTES + 4, next, &pointer), "offset");
    FAILS(HcclSymWinGetPeerPointer(window, 0, me->size, &pointer), "peer");
    FAILS_WITH(HCCL_E_PTR, HcclSymWinGetPeerPointer(window, 0, next, NULL), "ptr");

    OK(HcclBarrier(me->comm, me->stream));
    OK(aclrtMemcpyAsync(theirs, BYTES, numbers(me->id, COUNT), BYTES, ACL_MEMCPY_DEFAULT,
                        me->stream));
    OK(HcclBarrier(me->comm, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(has_numbers(own, COUNT, last, 0));
    OK(HcclAllReduce(own, own, COUNT, INT32, SUM, me->comm, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    meet();
    CHECK(has_sums(own, COUNT, me->size, 0) && has_sums(theirs, COUNT, me->size, 0));
    meet();

    /* First the owner alone lets go, and keeps its data. */
    if (me->id == 0) OK(HcclCommSymWinDeregister(window));
    meet();
    if (next == 0) {
        scribble(theirs);
        FAILS(HcclSymWinGetPeerPointer(window, 0, 0, &pointer), "rank 0 has deregistered");
    }
    if (last == 0) FAILS(HcclSymWinGetPeerPointer(window, 0, 0, &pointer), "has deregistered");
    meet();
    CHECK(has_sums(own, COUNT, me->size, 0));
    if (me->id != 0) OK(HcclCommSymWinDeregister(window));
    OK(aclrtFree(own));
    int32_t *reused = blank(COUNT);
    HcclCommSymWindow second = register_window(me, reused);
    CHECK(reach(second, 0, next) != theirs);
    CHECK(is_left_out_of_dumps(theirs) && is_left_out_of_dumps(reach(second, 0, next)));
    meet();
    scribble(theirs);
    meet();
    CHECK(is_blank(reused, COUNT) && is_blank(before, 50) && is_blank(after, 50));
}

TEST(processes_use_windows_and_outlive_them) { on_joined_processes(3, use_and_outlive); }
TEST(threads_use_windows_and_outlive_them) { on_joined_threads(3, use_and_outlive); }

static void use_a_mapping_then_destroy(Rank *me) {
    enum { GRANULE = 2 << 20 };
    aclrtPhysicalMemProp properties = {.memAttr = ACL_HBM_MEM_HUGE};
    aclrtDrvMemHandle block;
    HcclCommSymWindow found;
    size_t offset;
    char *range;
    OK(join(me, NULL));
    OK(aclrtReserveMemAddress((void **)&range, 2 * GRANULE, 0, NULL, 1));
    OK(aclrtMallocPhysical(&block, GRANULE, &properties, 0));
    OK(aclrtMapMem(range + GRANULE, GRANULE, 0, block, 0));
    int32_t *tail = (int32_t *)(range + 2 * GRANULE - BYTES);
    register_window(me, tail);
    OK(HcclCommSymWinGet(me->comm, tail, BYTES, &found, &offset));
    int32_t *theirs = reach(found, offset, 1 - me->id);
    memcpy(theirs, numbers(me->id, COUNT), BYTES);
    meet();
    if (me->id == 0) OK(HcclCommDestroy(me->comm));
    meet();
    scribble(theirs);
    meet();
    CHECK(has_numbers(tail, COUNT, 1 - me->id, 0));
}

TEST(destroying_a_communicator_ends_its_windows) { on_processes(2, use_a_mapping_then_destroy); }

/* `msync` fails where nothing is mapped. */
static void fork_with_a_pointer(Rank *me) {
    const uintptr_t theirs = (uintptr_t)reach(register_window(me, blank(COUNT)), 0, 1 - me->id);
    int status = -1;
    pid_t child = fork();
    if (child == 0) _exit(msync((void *)(theirs - theirs % getpagesize()), BYTES, MS_ASYNC));
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
    meet();
}

TEST(a_child_allocates_nothing_at_a_peers_window) { on_joined_processes(2, fork_with_a_pointer); }

/* Rank 1 says when its window may be written, and rank 0 when it has been. */
static void signal_in_a_graph(Rank *me) {
    int32_t *own = blank(COUNT), *data = blank(COUNT), *go = blank(1), *done = blank(1);
    int32_t *theirs = reach(register_window(me, own), 0, 1 - me->id);
    aclmdlRI graph;
    OK(aclmdlRICaptureBegin(me->stream, ACL_MODEL_RI_CAPTURE_MODE_RELAXED));
    if (me->id == 0) {
        OK(HcclRecv(go, 1, INT32, 1, me->comm, me->stream));
        OK(aclrtMemcpyAsync(theirs, BYTES, data, BYTES, ACL_MEMCPY_DEFAULT, me->stream));
        OK(HcclSend(done, 1, INT32, 1, me->comm, me->stream));
    } else {
        OK(aclrtMemsetAsync(own, BYTES, 0, BYTES, me->stream));
        OK(HcclSend(go, 1, INT32, 0, me->comm, me->stream));
        OK(HcclRecv(done, 1, INT32, 0, me->comm, me->stream));
        OK(aclrtMemcpyAsync(data, BYTES, own, BYTES, ACL_MEMCPY_DEFAULT, me->stream));
    }
    OK(aclmdlRICaptureEnd(me->stream, &graph));

    /* Each in turn gets as far as it can alone. */
    for (uint32_t round = 0; round < 3; round++) {
        for (size_t i = 0; me->id == 0 && i < COUNT; i++) data[i] = number(round, i);
        if (me->id != round % 2) meet();
        OK(aclmdlRIExecuteAsync(graph, me->stream));
        if (me->id == round % 2) {
            EQUAL(aclrtSynchronizeStreamWithTimeout(me->stream, 20), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
            meet();
        }
        OK(aclrtSynchronizeStream(me->stream));
        CHECK(has_numbers(data, COUNT, round, 0));
        meet();
    }
}

TEST(captured_copies_of_windows_keep_their_place) {
    print_no_errors();
    on_joined_processes(2, signal_in_a_graph);
}

static void free_while_registered(Rank *me) {
    int32_t *own = blank(COUNT), *theirs = reach(register_window(me, own), 0, 1 - me->id);
    OK(aclrtFree(own));
    int32_t *later = blank(COUNT);
    meet();
    scribble(theirs);
    meet();
    CHECK(is_blank(later, COUNT));
}

TEST(a_registered_block_is_not_reused) { on_joined_processes(2, free_while_registered); }

/* Rank 0 and each of the others share a window of rank 0's, in opposite orders. */
static void exchange_pairwise(Rank *me) {
    void *windows[2], *pointer;
    for (uint32_t i = 0; i < (me->id == 0 ? 2 : 1); i++) {
        const uint32_t owner = me->id ? me->id : 10 + i;
        const size_t count = COUNT * (me->id + 1);
        OK(HcclCommRegister(me->comm, numbers(owner, count), 4 * count, &windows[i], 0));
    }
    if (me->id == 0) {
        OK(HcclCommExchangeMem(me->comm, windows[0], &(uint32_t){2}, 1));
        OK(HcclCommExchangeMem(me->comm, windows[1], &(uint32_t){1}, 1));
        CHECK(has_numbers(reach(windows[0], 0, 2), 3 * COUNT, 2, 0));
        CHECK(has_numbers(reach(windows[1], BYTES, 1), COUNT, 1, COUNT));
        FAILS(HcclSymWinGetPeerPointer(windows[0], 0, 1, &pointer), "HcclCommExchangeMem");
        FAILS(HcclCommExchangeMem(me->comm, windows[0], &(uint32_t){3}, 1), "3");
        FAILS(HcclCommExchangeMem(me->comm, windows[0], NULL, 1), "peerRanks");
        FAILS(HcclCommDeregister(alone().comm, windows[0]), "another communicator");
    } else {
        OK(HcclCommExchangeMem(me->comm, windows[0], &(uint32_t){0}, 1));
        CHECK(has_numbers(reach(windows[0], 0, 0), COUNT, 12 - me->id, 0));
    }
    meet();
    OK(HcclCommDeregister(me->comm, windows[0]));
    FAILS(HcclCommDeregister(me->comm, windows[0]), "window");
}

TEST(exchanged_windows_pair_up_rank_by_rank) { on_joined_processes(3, exchange_pairwise); }

static void reach_another_server(Rank *me) {
    void *window, *pointer;
    uint32_t peer = 1 - me->id;
    FAILS_WITH(HCCL_E_NOT_SUPPORT,
               HcclSymWinGetPeerPointer(register_window(me, blank(COUNT)), 0, peer, &pointer),
               "another server");
    OK(HcclCommRegister(me->comm, blank(COUNT), BYTES, &window, 0));
    OK(HcclCommExchangeMem(me->comm, window, &peer, 1));
    OK(HcclCommDeregister(me->comm, window));
    check_all_reduce(me);
}

TEST_ON_SERVERS(no_pointer_leads_to_another_server) { on_joined_processes(2, reach_another_server); }

static bool is_stopped(pid_t process) {
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", process);
    FILE *file = fopen(path, "r");
    CHECK(file != NULL && fscanf(file, "%*d (%*[^)]) %c", &state) == 1);
    fclose(file);
    return state == 'T';
}

static void lose_a_peer(Rank *me) {
    OK(join(me, NULL));
    /* Its limit is the only one that is short. */
    OK(setenv("HCCL_CONNECT_TIMEOUT", "1", 1));
    Rank hasty = *me;
    OK(HcclCreateSubCommConfig(&me->comm, 2, (uint32_t[]){0, 1}, 1, me->id, NULL, &hasty.comm));
    int32_t *own = blank(COUNT);
    void *pointer;
    *own = getpid();
    HcclCommSymWindow windows[] = {register_window(me, own), register_window(&hasty, own)};
    meet();
    int32_t *theirs = reach(windows[0], 0, 1 - me->id);
    if (me->id == 1) reach(windows[1], 0, 0);
    meet();
    while (me->id == 1) pause();

    signal_rank(1, SIGSTOP);
    EVENTUALLY(is_stopped(*theirs));
    FAILS_WITH(HCCL_E_TIMEOUT, HcclCommSymWinDeregister(windows[1]), "rank 1 (host");
    signal_rank(1, SIGKILL);
    EVENTUALLY(*(volatile int32_t *)theirs == 0);
    scribble(theirs);
    FAILS_WITH(HCCL_E_REMOTE, HcclSymWinGetPeerPointer(windows[0], 0, 1, &pointer), "rank 1");
    for (size_t i = 0; i < LENGTH(windows); i++) OK(HcclCommSymWinDeregister(windows[i]));
    exit(0);
}

TEST(a_stopped_peer_holds_a_window_until_it_dies) { on_processes(2, lose_a_peer); }
