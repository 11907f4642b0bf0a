/* HcclCommConfig: its fields, its older sizes, and ranks that disagree. */

#include "../harness/harness.h"

#define SET(field, value) (config->field = (value), #field)
#define SET_TEXT(field, text) (strcpy(config->field, text), #field)

enum { SHARED_FIELDS = 15 };

/* Sets one of the fields that ranks must agree on, and returns its name. */
static const char *set_field(HcclCommConfig *config, int index) {
    switch (index) {
    case 0: return SET(hcclBufferSize, 7);
    case 1: return SET(hcclDeterministic, 2);
    case 2: return SET_TEXT(hcclCommName, "mine");
    case 3: return SET(hcclOpExpansionMode, 3);
    case 4: return SET(hcclRdmaTrafficClass, 255);
    case 5: return SET(hcclRdmaServiceLevel, 2);
    case 6: return SET(hcclJobID, 1ull << 40);
    case 7: return SET(aclGraphZeroCopyEnable, 1);
    case 8: return SET(hcclExecTimeOut, 90);
    case 9: return SET_TEXT(hcclAlgo, "level0:NA;level1:ring");
    case 10: return SET_TEXT(hcclRetryEnable, "L1:1, L2:0");
    case 11: return SET_TEXT(hcclRetryParams, "MaxCnt:3,HoldTime:100,IntervalTime:10");
    case 12: return SET_TEXT(hcclBufferName, "pool");
    case 13: return SET(hcclQos, 1);
    default: return SET(hcclSymWinMaxMemSizePerRank, 2);
    }
}

static void set_every_field(Rank *me) {
    HcclCommConfig config = unset_config();
    for (int i = 0; i < SHARED_FIELDS; i++) set_field(&config, i);
    config.hcclWorldRankID = 100 + me->id;
    sprintf(config.hcclUdi, "worker %u", me->id);
    OK(join(me, &config));
    check_all_reduce(me);
}

TEST(every_field_is_accepted_and_two_may_differ) { on_processes(2, set_every_field); }

static void disagree_on_each_field(Rank *me) {
    for (int i = 0; i < SHARED_FIELDS; i++) {
        HcclCommConfig unset = unset_config(), changed = unset;
        const char *field = set_field(&changed, i);
        FAILS_WITH(HCCL_E_PARA, join(me, me->id == 1 ? &changed : &unset), field);
    }
}

TEST(ranks_that_disagree_all_learn_the_field) { on_processes(3, disagree_on_each_field); }

static void disagree_on_the_size(Rank *me) {
    HcclRootInfo root = shared_root(me);
    FAILS_WITH(HCCL_E_PARA, HcclCommInitRootInfo(2 + me->id, &root, me->id, &me->comm), "ranks");
}

TEST(ranks_that_disagree_on_their_number_fail) { on_processes(2, disagree_on_the_size); }

static void split_in_disagreement(Rank *me) {
    for (int i = 0; i < SHARED_FIELDS; i++, meet()) {
        HcclCommConfig unset = unset_config(), changed = unset;
        const char *field = set_field(&changed, i);
        HcclComm child;
        OK(HcclCreateSubCommConfig(&me->comm, 2, ((uint32_t[]){0, 1}), i, me->id,
                                   me->id == 1 ? &changed : &unset, &child));
        int32_t *buffer = numbers(me->id, 4);
        HcclResult queued = HcclAllReduce(buffer, buffer, 4, INT32, SUM, child, me->stream);
        FAILS(or_synchronize(queued, me->stream), field);
    }
    check_all_reduce(me);
}

TEST(a_sub_communicator_names_the_field_at_its_first_call) {
    on_joined_processes(2, split_in_disagreement);
}

static void join_with_older_configs(Rank *me) {
    const uint64_t sizes[] = {32, 160, 288, 300, 312, 2104, 2232};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        HcclCommConfig config = unset_config();
        config.hcclBufferSize = 9;
        /* Rank 1 was built against today's header. */
        if (me->id == 0) memcpy(config.reserved, &sizes[i], sizeof sizes[i]);
        OK(join(me, me->id == 0 ? before_guard_page(&config, sizes[i]) : &config));
        check_all_reduce(me);
    }
}

TEST(an_older_config_is_read_as_far_as_it_goes) { on_processes(2, join_with_older_configs); }

static HcclResult init_alone(const HcclCommConfig *config) {
    HcclRootInfo root;
    HcclComm comm;
    OK(HcclGetRootInfo(&root));
    return HcclCommInitRootInfoConfig(1, &root, 0, config, &comm);
}

TEST(a_config_filled_in_by_hand_works) {
    struct {
        uint64_t size;
        uint32_t magic, version;
        uint64_t zero;
    } head = {312, 0xF0F0F0F0, 6, 0};
    HcclCommConfig config = unset_config();
    memcpy(config.reserved, &head, sizeof head);
    memset((char *)&config + 312, 0xAB, sizeof config - 312);
    strcpy(config.hcclCommName, "by hand");
    HcclComm found;
    OK(init_alone(&config));
    OK(HcclCommGetHandleWithName("by hand", &found));
}

TEST(a_config_that_was_never_initialised_is_refused) {
    for (int byte = 0; byte < 256; byte += 0x55) {
        HcclCommConfig config;
        memset(&config, byte, sizeof config);
        FAILS_WITH(HCCL_E_PARA, init_alone(&config), "HcclCommConfigInit");
    }
}

#define REFUSES(change, field)                                \
    do {                                                      \
        HcclCommConfig config = unset_config();               \
        change;                                               \
        FAILS_WITH(HCCL_E_PARA, init_alone(&config), #field); \
    } while (0)
#define REFUSES_VALUE(field, value) REFUSES(config.field = value, field)
#define REFUSES_TEXT(field, text) REFUSES(strcpy(config.field, text), field)
#define REFUSES_UNTERMINATED(field) REFUSES(memset(config.field, 'x', sizeof config.field), field)

TEST(a_bad_field_is_named) {
    REFUSES_VALUE(hcclBufferSize, 0);
    REFUSES_VALUE(hcclDeterministic, 3);
    REFUSES_VALUE(hcclOpExpansionMode, 8);
    REFUSES_VALUE(hcclRdmaTrafficClass, 256);
    REFUSES_VALUE(hcclRdmaServiceLevel, 8);
    REFUSES_VALUE(hcclExecTimeOut, -2);
    REFUSES_TEXT(hcclAlgo, "fastest");
    REFUSES_TEXT(hcclRetryEnable, "L1:2");
    REFUSES_TEXT(hcclRetryParams, "MaxCnt:0");
    REFUSES_UNTERMINATED(hcclCommName);
    REFUSES_UNTERMINATED(hcclUdi);
    REFUSES_UNTERMINATED(hcclAlgo);
    REFUSES_UNTERMINATED(hcclRetryEnable);
    REFUSES_UNTERMINATED(hcclRetryParams);
    REFUSES_UNTERMINATED(hcclBufferName);
}

TEST(every_expansion_mode_is_accepted) {
    HcclCommConfig config = unset_config();
    for (; config.hcclOpExpansionMode < 8; config.hcclOpExpansionMode++) OK(init_alone(&config));
}

/* Only the left fold loses each of the small terms. */
static void fold_strictly(Rank *me) {
    enum { COUNT = 1 << 19 };
    HcclCommConfig config = unset_config();
    config.hcclDeterministic = 2;
    OK(join(me, &config));
    float *terms = (float *)blank(COUNT);
    for (size_t i = 0; i < COUNT; i++) terms[i] = me->id == 0 ? 0x1p24f : 1;
    OK(HcclAllReduce(terms, terms, COUNT, HCCL_DATA_TYPE_FP32, SUM, me->comm, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    for (size_t i = 0; i < COUNT; i++) CHECK(terms[i] == 0x1p24f);
}

TEST(strict_mode_folds_in_rank_order) { on_processes(4, fold_strictly); }

static void ask_for_strict_in_three_ways(Rank *me) {
    HcclCommConfig config = unset_config();
    HcclConfigValue level = {-1};
    OK(setenv("HCCL_DETERMINISTIC", me->id == 0 ? "strict" : "false", 1));
    if (me->id > 0) OK(HcclSetConfig(HCCL_DETERMINISTIC, (HcclConfigValue){me->id == 1 ? 2 : 1}));
    OK(HcclGetConfig(HCCL_DETERMINISTIC, &level));
    EQUAL(level.value, me->id < 2 ? 2 : 1);
    if (me->id == 2) config.hcclDeterministic = 2;
    OK(join(me, &config));
    FAILS_WITH(HCCL_E_PARA, HcclSetConfig(HCCL_DETERMINISTIC, (HcclConfigValue){3}), "3");
    FAILS(HcclSetConfig(HCCL_CONFIG_RESERVED, level), "");
    FAILS(HcclGetConfig(HCCL_CONFIG_RESERVED, &level), "");
}

TEST(the_field_beats_set_config_which_beats_the_variable) {
    on_processes(3, ask_for_strict_in_three_ways);
}
