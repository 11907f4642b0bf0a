/* Making communicators, asking about them and destroying them. */

#include "../harness/harness.h"

static void check_position(HcclComm comm, uint32_t id, uint32_t size) {
    uint32_t found = ~0u;
    OK(HcclGetRankId(comm, &found));
    EQUAL(found, id);
    OK(HcclGetRankSize(comm, &found));
    EQUAL(found, size);
}

static void join_twice(Rank *me) {
    Rank second = *me;
    HcclCommConfig config = unset_config();
    OK(join(me, NULL));
    OK(join(&second, &config));
    check_position(me->comm, me->id, me->size);
    check_position(second.comm, me->id, me->size);

    char names[2][COMM_NAME_MAX_LENGTH];
    OK(HcclGetCommName(me->comm, names[0]));
    OK(HcclGetCommName(second.comm, names[1]));
    CHECK(names[0][0] != 0 && strcmp(names[0], names[1]) != 0);

    check_all_reduce(me);
    OK(HcclCommDestroy(me->comm));
    check_all_reduce(&second);
    HcclResult health = HCCL_E_RESERVED;
    OK(HcclGetCommAsyncError(second.comm, &health));
    EQUAL(health, HCCL_SUCCESS);
    OK(HcclCommDestroy(second.comm));
}

TEST(processes_make_two_communicators) { on_processes(3, join_twice); }

TEST(threads_make_two_communicators_at_once) { on_threads(4, join_twice); }

TEST(without_any_set_up_a_program_is_on_device_0) {
    Rank me = alone();
    check_all_reduce(&me);
    int32_t device = -1;
    OK(aclrtGetDevice(&device));
    EQUAL(device, 0);
}

static void keep_256_bytes(Rank *me) {
    HcclRootInfo whole = shared_root(me);
    CHECK(memchr(whole.internal, 0, 256) != NULL);
    OK(HcclCommInitRootInfo(2, before_guard_page(&whole, 256), me->id, &me->comm));
    check_all_reduce(me);
    OK(HcclGetRootInfo(before_guard_page(&whole, 256)));
}

TEST(a_root_info_fits_256_bytes) { on_processes(2, keep_256_bytes); }

static HcclComm all[3];
static int32_t devices[] = {5, 1, 3};

static void drive_one_of_all(Rank *me) {
    OK(aclrtSetDevice(devices[me->id]));
    me->comm = all[me->id];
    check_position(me->comm, me->id, 3);
    check_all_reduce(me);
    OK(HcclCommDestroy(me->comm));
}

TEST(init_all_makes_a_rank_for_each_device) {
    OK(HcclCommInitAll(3, devices, all));
    on_threads(3, drive_one_of_all);
    FAILS_WITH(HCCL_E_PARA, HcclCommInitAll(2, ((int32_t[]){1, 1}), all), "1");
    FAILS_WITH(HCCL_E_PARA, HcclCommInitAll(2, ((int32_t[]){0, 99}), all), "99");
    FAILS_WITH(HCCL_E_PARA, HcclCommInitAll(0, devices, all), "");
}

static void find_by_name(Rank *me) {
    HcclCommConfig config = unset_config();
    memset(config.hcclCommName, 'n', COMM_NAME_MAX_LENGTH - 1);
    OK(join(me, &config));
    char *name = before_guard_page(config.hcclUdi, COMM_NAME_MAX_LENGTH);
    HcclComm found = NULL;
    OK(HcclGetCommName(me->comm, name));
    CHECK(strcmp(name, config.hcclCommName) == 0);
    OK(HcclCommGetHandleWithName(name, &found));
    CHECK(found == me->comm);

    Rank twin = *me;
    FAILS(join(&twin, &config), name);
    meet();
    OK(HcclCommDestroy(me->comm));
    meet();
    FAILS(HcclCommGetHandleWithName(name, &found), name);
    OK(join(&twin, &config));
}

TEST(a_name_is_taken_while_its_communicator_lives) { on_threads(2, find_by_name); }

static void split(Rank *me) {
    /* Members are listed backwards, and disagree about the id. */
    uint32_t members[] = {2 + me->id % 2, me->id % 2};
    Rank half = {.id = me->id < 2, .size = 2, .stream = me->stream};
    HcclCommConfig config = unset_config();
    OK(HcclCreateSubCommConfig(&me->comm, 2, members, 70 + me->id, half.id, &config, &half.comm));
    check_position(half.comm, half.id, 2);
    check_all_reduce(&half);
    check_all_reduce(me);

    char name[COMM_NAME_MAX_LENGTH], expected[2 * COMM_NAME_MAX_LENGTH];
    OK(HcclGetCommName(me->comm, name));
    sprintf(expected, "%s_sub_%u", name, 70 + me->id);
    OK(HcclGetCommName(half.comm, name));
    CHECK(strcmp(name, expected) == 0);

    Rank single = {.size = 1};
    OK(HcclCreateSubCommConfig(&half.comm, 1, &half.id, 1, 0, &config, &single.comm));
    OK(HcclCommDestroy(half.comm));
    check_all_reduce(&single);
    OK(HcclCommDestroy(single.comm));
}

TEST(sub_communicators_follow_their_list) { on_joined_processes(4, split); }

static void split_in_turn(Rank *me) {
    HcclCommConfig config = unset_config();
    Rank pair = {.id = me->id, .size = 2};
    for (uint32_t turn = 0; turn < 2; turn++, meet()) {
        if (me->id != turn) continue;
        OK(HcclCreateSubCommConfig(&me->comm, 2, ((uint32_t[]){0, 1}), 1, turn, &config,
                                   &pair.comm));
    }
    if (me->id < 2) check_all_reduce(&pair);
}

TEST(only_members_split_and_none_waits) { on_joined_processes(3, split_in_turn); }

static HcclComm left_for_exit;

static void destroy_at_exit(void) { OK(HcclCommDestroy(left_for_exit)); }

static void leave_it_for_exit(Rank *me) {
    OK(atexit(destroy_at_exit));
    OK(join(me, NULL));
    check_all_reduce(me);
    left_for_exit = me->comm;
}

TEST(a_static_destructor_may_destroy) { on_processes(2, leave_it_for_exit); }

TEST(every_code_has_its_own_text) {
    for (int code = 0; code < HCCL_E_RESERVED; code++) {
        for (int other = 0; other < code; other++) {
            CHECK(strcmp(HcclGetErrorString(code), HcclGetErrorString(other)) != 0);
        }
    }
    CHECK(strlen(HcclGetErrorString(-7)) > 0 && strlen(HcclGetErrorString(1000)) > 0);
}
