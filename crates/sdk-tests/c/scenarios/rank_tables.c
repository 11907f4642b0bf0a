/* Communicators from rank tables. A `device_ip` is never used. */

#include "../harness/harness.h"

static const char TABLE[] = "table.json";

/* Turns ' into ", and @ into a name that keeps this job apart from others. */
static void write_table(const char *text) {
    FILE *file = fopen(TABLE, "w");
    CHECK(file != NULL);
    for (; *text; text++) {
        if (*text == '@')
            fprintf(file, "server-%d", getpid());
        else
            fputc(*text == '\'' ? '"' : *text, file);
    }
    OK(fclose(file));
}

#define TWO_DEVICES "[{'device_id': '0', 'rank_id': '0'}, {'device_id': '1', 'rank_id': '1'}]"
#define ONE_SERVER "'server_list': [{'server_id': '@', 'device': " TWO_DEVICES "}]"
#define PLAIN_TABLE "{'status': 'completed', 'version': '1.0', " ONE_SERVER "}"

static void join_by_table(Rank *me) {
    HcclComm again;
    OK(HcclCommInitClusterInfo(TABLE, me->id, &me->comm));
    check_all_reduce(me);
    FAILS(HcclCommInitClusterInfo(TABLE, me->id, &again), "");
    OK(HcclCommDestroy(me->comm));

    HcclCommConfig config = unset_config();
    strcpy(config.hcclCommName, "tabled");
    OK(HcclCommInitClusterInfoConfig(TABLE, me->id, &config, &me->comm));
    OK(HcclCommGetHandleWithName("tabled", &again));
    CHECK(again == me->comm);
    check_all_reduce(me);
    OK(HcclCommDestroy(me->comm));
}

TEST(processes_and_threads_join_by_table) {
    write_table(PLAIN_TABLE);
    on_processes(2, join_by_table);
    on_threads(2, join_by_table);
}

TEST(tables_of_every_shape_work) {
    const char *tables[] = {
        "{'server_list': [{'server_id': '@', 'host_nic_ip': 'reserve', 'device': ["
        "{'device_id': 5, 'device_ip': '127.0.0.5', 'rank_id': 1},"
        "{'device_id': 4, 'device_ip': '', 'rank_id': 0}]}], 'version': '1.0', 'status': "
        "'completed'}",

        "{'status': 'completed', 'version': '1.2', 'server_count': '1', " ONE_SERVER
        ","
        "'super_pod_list': [{'super_pod_id': '0', 'server_list': [{'server_id': '@'}]}]}",

        "{'status': 'completed', 'group_count': '1', 'group_list': [{'instance_list': ["
        "{'rank_id': '0', 'server_id': '@', 'devices': [{'device_id': '0'}]},"
        "{'rank_id': '1', 'server_id': '@', 'devices': [{'device_id': '1'}]}]}]}"};
    for (size_t i = 0; i < LENGTH(tables); i++) {
        write_table(tables[i]);
        on_processes(2, join_by_table);
    }
}

TEST(one_thread_joins_by_table_in_a_group) {
    Rank ranks[2] = {{.id = 0, .size = 2}, {.id = 1, .size = 2}};
    HcclCommConfig config = unset_config();
    write_table(PLAIN_TABLE);
    OK(HcclGroupStart());
    OK(aclrtSetDevice(0));
    OK(HcclCommInitClusterInfo(TABLE, 0, &ranks[0].comm));
    OK(aclrtSetDevice(1));
    OK(HcclCommInitClusterInfoConfig(TABLE, 1, &config, &ranks[1].comm));
    OK(HcclGroupEnd());
    for (uint32_t i = 0, id; i < 2; i++) {
        OK(HcclGetRankId(ranks[i].comm, &id));
        EQUAL(id, i);
    }
}

TEST(a_bad_table_says_what_is_wrong) {
    HcclComm comm;
    FAILS(HcclCommInitClusterInfo("absent.json", 0, &comm), "absent.json");
    write_table(PLAIN_TABLE);
    FAILS_WITH(HCCL_E_PARA, HcclCommInitClusterInfo(TABLE, 7, &comm), "7");
    write_table("{'status': 'completed',\n oops}");
    FAILS(HcclCommInitClusterInfo(TABLE, 0, &comm), "line 2");
    write_table("{'status': 'completed', 'version': '2.0'}");
    FAILS(HcclCommInitClusterInfo(TABLE, 0, &comm), "2.0");
    OK(setenv("HCCL_CONNECT_TIMEOUT", "1", 1));
    write_table("{'status': 'initializing', 'version': '1.0', " ONE_SERVER "}");
    FAILS(HcclCommInitClusterInfo(TABLE, 0, &comm), "initializing");

    char endless[4096];
    memset(endless, 'a', sizeof endless);
    FAILS(HcclCommInitClusterInfo(before_guard_page(endless, sizeof endless), 0, &comm), "");
}

TEST(a_table_of_two_servers_waits_for_the_other) {
    HcclComm comm;
    write_table(
        "{'status': 'completed', 'version': '1.0', 'server_list': ["
        "{'server_id': '127.0.0.1', 'device': [{'device_id': '0', 'rank_id': '0'}]},"
        "{'server_id': '127.0.0.2', 'device': [{'device_id': '0', 'rank_id': '1'}]}]}");
    OK(setenv("HCCL_TOKEN", "sesame", 1));
    OK(setenv("HCCL_CONNECT_TIMEOUT", "1", 1));
    FAILS_WITH(HCCL_E_TIMEOUT, HcclCommInitClusterInfo(TABLE, 0, &comm), "rank 1 did not join");
    FAILS(HcclCommInitClusterInfo(TABLE, 0, &comm), "raise HCCL_CONNECT_TIMEOUT");
}

/* The bytes that this server has sent on eth0 or eth1. */
static long long sent_on(int nic) {
    char line[256];
    long long bytes = -1, found;
    int number;
    FILE *file = fopen("/proc/self/net/dev", "r");
    while (fgets(line, sizeof line, file))
        if (sscanf(line, " eth%d: %*s %*s %*s %*s %*s %*s %*s %*s %lld", &number, &found) == 2 &&
            number == nic)
            bytes = found;
    OK(fclose(file));
    CHECK(bytes >= 0);
    return bytes;
}

static void check_sums_on(Rank *me, int nic) {
    enum { COUNT = 1 << 18 };
    int32_t *buffer = numbers(me->id, COUNT);
    meet();
    long long used = sent_on(nic), idle = sent_on(!nic);
    meet();
    OK(HcclAllReduce(buffer, buffer, COUNT, INT32, SUM, me->comm, NULL));
    OK(aclrtSynchronizeStream(NULL));
    CHECK(has_sums(buffer, COUNT, me->size, 0));
    meet();
    CHECK(sent_on(nic) - used >= 4 * COUNT && sent_on(!nic) - idle < COUNT / 2);
}

static void switch_nics(Rank *me) {
    OK(HcclCommInitClusterInfo(TABLE, me->id, &me->comm));
    check_all_reduce(me);
    check_sums_on(me, 0);
    OK(HcclCommWorkingDevNicSet(me->comm, (uint32_t[]){0, 1}, (bool[]){false, true}, 2));
    check_sums_on(me, 1);
    OK(HcclCommWorkingDevNicSet(me->comm, NULL, NULL, 0));
    FAILS_WITH(HCCL_E_PARA,
               HcclCommWorkingDevNicSet(me->comm, (uint32_t[]){1, 2}, (bool[2]){false}, 2), "2");
    FAILS_WITH(HCCL_E_PARA,
               HcclCommWorkingDevNicSet(me->comm, (uint32_t[3]){1}, (bool[3]){false}, 3), "nRanks");
    check_sums_on(me, 1);
    OK(HcclCommWorkingDevNicSet(me->comm, &(uint32_t){1}, &(bool){false}, 1));
    check_sums_on(me, 0);
    OK(HcclCommDestroy(me->comm));
}

SCENARIO(backup_addresses) {
    OK(chdir(getenv("HOME")));
    write_table(
        "{'status': 'completed', 'version': '1.2', 'server_list': ["
        "{'server_id': '192.0.2.1', 'device': ["
        "{'device_id': '0', 'rank_id': '0', 'backup_device_ip': '198.51.100.1'}]},"
        "{'server_id': '192.0.2.2', 'device': ["
        "{'device_id': '1', 'rank_id': '1', 'backup_device_ip': '198.51.100.2'}]}]}");
    on_processes(2, switch_nics);
}
