/* Ranks leave a running job, and come back. */

#include "../harness/harness.h"

static void take(Rank *me, HcclComm successor) {
    OK(HcclCommDestroy(me->comm));
    me->comm = successor;
}

static void admit_one_in_place_of(Rank *me, uint32_t lost) {
    HcclComm next;
    uint32_t waiting;
    OK(HcclRsCommShrink(me->comm, 1, &lost, &next));
    take(me, next);
    EVENTUALLY(HcclRsCommGetWaiting(me->comm, &waiting) == 0 && waiting == 1);
    OK(HcclRsCommGrow(me->comm, &next));
    take(me, next);
}

static void check_replaced(Rank *me, uint32_t lost) {
    uint32_t id, ranks[MAX_RANKS], count;
    OK(HcclGetRankId(me->comm, &id));
    EQUAL(id, me->id);
    OK(HcclRsCommGetNewcomers(me->comm, ranks, &count));
    CHECK(count == 1 && ranks[0] == lost);
    check_all_reduce(me);
    HcclComm grown = me->comm;
    OK(HcclRsCommGrow(me->comm, &grown));
    CHECK(grown == NULL);
    meet();
}

static void set_number(const char *name, long number) {
    char text[24];
    snprintf(text, sizeof text, "%ld", number);
    OK(setenv(name, text, 1));
}

static void leave_and_come_back(Rank *me) {
    set_number("HCCL_RANK", me->id);
    set_number("HCCL_RANKS", me->size);
    set_number("HCCL_JOB", getppid());
    OK(HcclRsCommJoin(NULL, &me->comm));
    meet();
    if (me->id == 0) {
        OK(HcclCommDestroy(me->comm));
        OK(HcclRsCommJoin(NULL, &me->comm));
    } else {
        admit_one_in_place_of(me, 0);
    }
    check_replaced(me, 0);

    HcclRootInfo invitation;
    OK(HcclRsCommInvite(me->comm, &invitation));
    meet();
    if (me->id == 2) {
        HcclCommConfig config = unset_config();
        OK(HcclCommDestroy(me->comm));
        OK(HcclRsCommJoinInvited(&invitation, 2, &config, &me->comm));
    } else {
        admit_one_in_place_of(me, 2);
    }
    check_replaced(me, 2);
    OK(HcclCommDestroy(me->comm));
}

TEST(a_rank_comes_back_by_its_variables_or_by_invitation) { on_processes(3, leave_and_come_back); }

TEST(bad_arguments_to_growing_are_refused) {
    Rank me = alone();
    HcclComm comm;
    HcclRootInfo invitation = {0};
    uint32_t count;
    FAILS_WITH(HCCL_E_PTR, HcclRsCommJoin(NULL, NULL), "comm");
    FAILS_WITH(HCCL_E_PTR, HcclRsCommGetWaiting(me.comm, NULL), "count");
    FAILS_WITH(HCCL_E_PTR, HcclRsCommGrow(me.comm, NULL), "newComm");
    FAILS_WITH(HCCL_E_PTR, HcclRsCommGetNewcomers(me.comm, NULL, &count), "ranks");
    FAILS_WITH(HCCL_E_PTR, HcclRsCommInvite(me.comm, NULL), "invitation");
    FAILS_WITH(HCCL_E_PTR, HcclRsCommJoinInvited(NULL, 0, NULL, &comm), "invitation");
    FAILS_WITH(HCCL_E_PARA, HcclRsCommJoinInvited(&invitation, 0, NULL, &comm), "damaged");
    OK(HcclRsCommInvite(me.comm, &invitation));
    FAILS_WITH(HCCL_E_PARA, HcclRsCommJoinInvited(&invitation, 1 << 20, NULL, &comm), "below");
    check_all_reduce(&me);
    OK(HcclCommDestroy(me.comm));
    FAILS(HcclRsCommJoinInvited(&invitation, HCCL_RS_ANY_RANK, NULL, &comm), "nobody answers");
}
