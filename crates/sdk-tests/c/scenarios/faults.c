/* Whatever goes wrong, every other rank is told who is at fault, and can go on without it. */

#include <sys/socket.h>

#include "../harness/harness.h"

enum { LARGE = 1 << 18 };

static int all_reduce_on(HcclComm comm, const Rank *me, size_t count) {
    int32_t *buffer = numbers(me->id, count);
    HcclResult queued = HcclAllReduce(buffer, buffer, count, INT32, SUM, comm, me->stream);
    return or_synchronize(queued, me->stream);
}

static int all_reduce(const Rank *me, size_t count) { return all_reduce_on(me->comm, me, count); }

static void set_limits(const char *warning, const char *timeout) {
    OK(setenv("HCCL_STALL_WARNING", warning, 1));
    OK(setenv("HCCL_EXEC_TIMEOUT", timeout, 1));
}

/* Replaces the communicator with one that lacks the only lost rank. */
static void go_on_without(Rank *me, uint32_t victim) {
    uint32_t lost[MAX_RANKS], count;
    OK(HcclRsCommGetLostRanks(me->comm, lost, &count));
    EQUAL(count, 1);
    EQUAL(lost[0], victim);
    HcclComm failed = me->comm;
    OK(HcclRsCommShrink(failed, count, lost, &me->comm));
    OK(HcclCommDestroy(failed));
    uint32_t expected = me->id - (me->id > victim);
    OK(HcclGetRankId(me->comm, &me->id));
    OK(HcclGetRankSize(me->comm, &me->size));
    EQUAL(me->id, expected);
    check_all_reduce(me);
}

static void survive_rank_0(Rank *me) {
    pid_t scenario = getppid();
    OK(join(me, NULL));
    check_all_reduce(me);
    meet();
    if (me->id == 0) {
        if (fork() == 0) {
            EVENTUALLY(kill(scenario, 0) != 0);
            _exit(0);
        }
        int32_t *buffer = numbers(0, LARGE);
        OK(HcclAllReduce(buffer, buffer, LARGE, INT32, SUM, me->comm, me->stream));
        signal_rank(0, SIGKILL);
    }
    int code;
    do code = all_reduce(me, LARGE);
    while (code == 0);
    FAILS(code, "rank 0 has exited or closed its communicator (host ");
    go_on_without(me, 0);
    EQUAL(me->size, 3);
    OK(HcclCommDestroy(me->comm));
    exit(0);
}

TEST_ON_SERVERS_TOO(a_killed_rank_is_named_and_left_out_although_its_child_lives) {
    set_limits("0", "0");
    on_processes(4, survive_rank_0);
}

static void survive_a_frozen_rank(Rank *me) {
    bool is_frozen = me->id == 2;
    meet();
    if (is_frozen) {
        OK(raise(SIGSTOP));
        FAILS(all_reduce(me, LARGE), "");
    } else {
        FAILS(all_reduce(me, LARGE), "rank 2, which is unresponsive");
        go_on_without(me, 2);
    }
    if (me->id == 0) {
        await_warning("rank 2, which is unresponsive");
        signal_rank(2, SIGCONT);
    }
    meet();
}

TEST_ON_SERVERS_TOO(a_frozen_rank_is_warned_of_named_and_left_out) {
    set_limits("2", "4");
    on_joined_processes(3, survive_a_frozen_rank);
}

static void cut_a_cable(Rank *me) {
    check_all_reduce(me);
    meet();
    if (me->id == 2) OK(system("PATH=$PATH:/sbin ip link set eth0 down"));
    meet();
    if (me->id != 2) {
        FAILS(all_reduce(me, LARGE), "rank 2, which is unresponsive (host server2");
        go_on_without(me, 2);
    }
    if (me->id == 0) await_warning("rank 2, which is unresponsive");
    meet();
    /* Destroying a healthy communicator would wait for the network to return. */
    if (me->id == 2) OK(HcclRsCommAbort(me->comm));
}

TEST_ON_SERVERS(a_rank_whose_network_is_cut_is_named_and_left_out) {
    set_limits("2", "4");
    /* Else the links give their own warning after 6 s, which a slow run would reach. */
    OK(setenv("HCCL_OP_RETRY_ENABLE", "L1:0", 1));
    on_joined_processes(3, cut_a_cable);
}

/* Connecting a TCP socket to no address resets it, as a firewall would, and leaves it open. */
static void reset_connections(void) {
    struct sockaddr peer, nowhere = {.sa_family = AF_UNSPEC};
    for (int file = 0; file < 256; file++)
        if (getpeername(file, &peer, &(socklen_t){sizeof peer}) == 0 && peer.sa_family == AF_INET)
            OK(connect(file, &nowhere, sizeof nowhere));
}

static void lose_a_connection(Rank *me) {
    check_all_reduce(me);
    meet();
    if (me->id == 1) reset_connections();
    meet();
    int code = all_reduce(me, LARGE);
    const char *message = aclGetRecentErrMsg();
    CHECK(code != 0 && strstr(message, "was reset"));
    CHECK(strstr(message, "rank 0 (host server0)") && strstr(message, "rank 1 (host server1)"));
    dprintf(STDOUT_FILENO, "%s\n", message);
    meet();
}

TEST_ON_SERVERS(with_retry_off_a_reset_connection_names_both_ends) {
    set_limits("0", "0");
    OK(setenv("HCCL_OP_RETRY_ENABLE", "L1:0", 1));
    on_joined_processes(2, lose_a_connection);
}

static void heal_by_config(Rank *me) {
    HcclCommConfig config = unset_config();
    strcpy(config.hcclRetryEnable, "L1:1");
    OK(join(me, &config));
    check_all_reduce(me);
    meet();
    if (me->id == 1) reset_connections();
    meet();
    check_all_reduce(me);
    meet();
    OK(HcclCommDestroy(me->comm));
}

TEST_ON_SERVERS(a_config_that_allows_retries_beats_the_variable) {
    OK(setenv("ASCEND_GLOBAL_LOG_LEVEL", "4", 1));
    OK(setenv("HCCL_OP_RETRY_ENABLE", "L1:0", 1));
    on_processes(2, heal_by_config);
}

static void run_out_of_attempts(Rank *me) {
    HcclCommConfig config = unset_config();
    strcpy(config.hcclRetryEnable, "L1:1");
    strcpy(config.hcclRetryParams, "MaxCnt:2,HoldTime:0,IntervalTime:10");
    OK(join(me, &config));
    check_all_reduce(me);
    meet();
    OK(system("PATH=$PATH:/sbin ip link set eth0 down"));
    meet();
    reset_connections();
    HcclResult error;
    EVENTUALLY(HcclGetCommAsyncError(me->comm, &error) != 0 || error != 0);
    EQUAL(error, HCCL_E_OPRETRY_FAIL);
    EQUAL(all_reduce(me, 8), HCCL_E_OPRETRY_FAIL);
    CHECK(strstr(aclGetRecentErrMsg(), "2 attempts"));
}

TEST_ON_SERVERS(retries_that_run_out_have_their_own_code) {
    OK(setenv("ASCEND_GLOBAL_LOG_LEVEL", "4", 1));
    on_processes(2, run_out_of_attempts);
}

static void be_late(Rank *me) {
    if (me->id == 1) await_warning("rank 1, which is alive but late");
    check_all_reduce(me);
}

TEST_ON_SERVERS_TOO(a_late_rank_costs_only_a_warning) {
    set_limits("2", "0");
    on_joined_processes(3, be_late);
}

static void receive_from_the_other(Rank *me) {
    meet();
    HcclResult queued = HcclRecv(blank(1), 1, INT32, 1 - me->id, me->comm, me->stream);
    FAILS(or_synchronize(queued, me->stream), "break this cycle");
    if (me->id == 0) await_warning("break this cycle");
    meet();
}

TEST_ON_SERVERS_TOO(two_receives_are_a_cycle) {
    set_limits("2", "4");
    on_joined_processes(2, receive_from_the_other);
}

static void cross_two_communicators(Rank *me) {
    HcclComm both[2] = {me->comm};
    OK(join(me, NULL));
    both[1] = me->comm;
    meet();
    FAILS(all_reduce_on(both[me->id], me, 8), "break this cycle");
    if (me->id == 0) await_warning("break this cycle");
    meet();
    OK(HcclCommDestroy(both[0]));
}

TEST_ON_SERVERS_TOO(communicators_used_in_opposite_orders_are_a_cycle) {
    set_limits("2", "4");
    on_joined_processes(2, cross_two_communicators);
}

/* Makes a call in which the last rank differs from the rest. */
typedef HcclResult Disagreement(const Rank *me, bool is_odd, int32_t *from, int32_t *into);

static HcclResult in_collective(const Rank *me, bool is_odd, int32_t *from, int32_t *into) {
    return is_odd ? HcclAllGather(from, into, 7, INT32, me->comm, me->stream)
                  : HcclAllReduce(from, into, 7, INT32, SUM, me->comm, me->stream);
}

static HcclResult in_count(const Rank *me, bool is_odd, int32_t *from, int32_t *into) {
    return HcclAllReduce(from, into, is_odd ? LARGE : 77, INT32, SUM, me->comm, me->stream);
}

static HcclResult in_type(const Rank *me, bool is_odd, int32_t *from, int32_t *into) {
    HcclDataType type = is_odd ? HCCL_DATA_TYPE_FP32 : INT32;
    return HcclAllReduce(from, into, 7, type, SUM, me->comm, me->stream);
}

static HcclResult in_reduction(const Rank *me, bool is_odd, int32_t *from, int32_t *into) {
    HcclReduceOp reduction = is_odd ? HCCL_REDUCE_MAX : SUM;
    return HcclAllReduce(from, into, 7, INT32, reduction, me->comm, me->stream);
}

static HcclResult in_root(const Rank *me, bool is_odd, int32_t *from, int32_t *into) {
    return HcclReduce(from, into, 7, INT32, SUM, is_odd, me->comm, me->stream);
}

static HcclResult in_one_count(const Rank *me, bool is_odd, int32_t *from, int32_t *into) {
    uint64_t sent[] = {77, 77, 77}, expected[] = {77 + is_odd, 77, 77}, starts[] = {0, 100, 200};
    return HcclAlltoAllV(from, sent, starts, INT32, into, expected, starts, INT32, me->comm,
                         me->stream);
}

static HcclResult in_a_message(const Rank *me, bool is_odd, int32_t *from, int32_t *into) {
    if (is_odd) return HcclRecv(into, 78, INT32, 0, me->comm, me->stream);
    return me->id == 0 ? HcclSend(from, 77, INT32, 2, me->comm, me->stream) : HCCL_SUCCESS;
}

static void disagree_in_every_way(Rank *me) {
    const struct {
        Disagreement *call;
        const char *odd, *usual;
    } ways[] = {
        {in_collective, "AllGather on rank 2", "AllReduce on rank"},
        {in_count, "262144 on rank 2", "77 on rank"},
        {in_type, "f32 on rank 2", "i32 on rank"},
        {in_reduction, "max on rank 2", "sum on rank"},
        {in_root, "1 on rank 2", "0 on rank"},
        {in_one_count, "312 on rank 2", "308 on rank 0"},
        {in_a_message, "78 on rank 2", "77 on rank 0"},
    };
    int32_t *from = numbers(me->id, LARGE), *into = blank(LARGE);
    for (size_t way = 0; way < LENGTH(ways); way++) {
        OK(join(me, NULL));
        int code = or_synchronize(ways[way].call(me, me->id == 2, from, into), me->stream);
        /* A rank that only sent learns at its next call. */
        if (code == 0) code = or_synchronize(HcclBarrier(me->comm, me->stream), me->stream);
        const char *message = aclGetRecentErrMsg();
        CHECK(code != 0 && strstr(message, ways[way].odd) && strstr(message, ways[way].usual));
        dprintf(STDOUT_FILENO, "%s\n", message);
        OK(HcclCommDestroy(me->comm));
    }
}

TEST_ON_SERVERS_TOO(a_disagreement_gives_both_values_and_ranks) {
    set_limits("0", "0");
    on_processes(3, disagree_in_every_way);
}

static void *abort_communicator(void *comm) {
    OK(HcclRsCommAbort(comm));
    return NULL;
}

static void abort_from_another_thread(Rank *me) {
    pthread_t other;
    if (me->id == 0) OK(pthread_create(&other, NULL, abort_communicator, me->comm));
    if (me->id < 2) FAILS(all_reduce(me, 8), "rank 0 aborted");
    if (me->id == 0) OK(pthread_join(other, NULL));
    HcclComm aborted = me->comm;
    OK(HcclRsCommShrink(aborted, 0, NULL, &me->comm));
    OK(HcclCommDestroy(aborted));
    check_all_reduce(me);
}

TEST_ON_SERVERS_TOO(an_abort_ends_every_call_and_a_shrink_starts_anew) {
    set_limits("0", "0");
    on_joined_processes(3, abort_from_another_thread);
}

TEST(bad_arguments_to_recovery_are_refused) {
    Rank me = alone();
    HcclComm shrunk;
    uint32_t ranks[] = {0, 1}, count;
    FAILS_WITH(HCCL_E_PTR, HcclRsCommGetLostRanks(me.comm, NULL, &count), "ranks");
    FAILS_WITH(HCCL_E_PTR, HcclRsCommShrink(me.comm, 1, NULL, &shrunk), "excluded");
    FAILS_WITH(HCCL_E_PTR, HcclRsCommShrink(me.comm, 0, NULL, NULL), "newComm");
    FAILS_WITH(HCCL_E_PARA, HcclRsCommShrink(me.comm, 2, ranks, &shrunk), "count is 2");
    FAILS_WITH(HCCL_E_PARA, HcclRsCommShrink(me.comm, 1, &ranks[1], &shrunk), "an excluded rank");
    FAILS_WITH(HCCL_E_PARA, HcclRsCommShrink(me.comm, 1, ranks, &shrunk), "caller is excluded");
    FAILS(HcclRsCommAbort(NULL), "");
    check_all_reduce(&me);
}
