/* One rank of a job whose start-up goes wrong. start_up.rs starts the ranks, and judges them by
 * what they print: the result of joining, and its message. */

#include <fcntl.h>
#include <sys/resource.h>

#include "../harness/harness.h"

static uint32_t variable(const char *name) {
    const char *value = getenv(name);
    return value ? atoi(value) : 0;
}

/* Rank 0 makes it, and leaves it in a file. */
static HcclRootInfo root_info(uint32_t rank) {
    HcclRootInfo root;
    if (rank == 0) {
        OK(HcclGetRootInfo(&root));
        FILE *draft = fopen("draft", "w");
        EQUAL(fwrite(&root, sizeof root, 1, draft), 1);
        OK(fclose(draft));
        OK(rename("draft", "root"));
    }
    EVENTUALLY(access("root", F_OK) == 0);
    FILE *file = fopen("root", "r");
    EQUAL(fread(&root, sizeof root, 1, file), 1);
    OK(fclose(file));
    return root;
}

static void leave_one_descriptor(void) {
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
    int last = -1;
    for (int next; (next = open("/dev/null", O_RDONLY)) >= 0;) last = next;
    OK(close(last));
}

SCENARIO(join_and_report) {
    uint32_t rank = variable("ME"), size = variable("SIZE");
    bool has_table = access("table.json", F_OK) == 0;
    HcclRootInfo root = has_table ? (HcclRootInfo){0} : root_info(rank);
    HcclCommConfig config = unset_config();
    HcclComm comm;
    if (variable("BAD_FIELD")) config.hcclDeterministic = 7;
    OK(aclrtSetDevice(0));
    if (variable("FEW_DESCRIPTORS")) leave_one_descriptor();
    HcclResult result = has_table
                            ? HcclCommInitClusterInfoConfig("table.json", rank, &config, &comm)
                            : HcclCommInitRootInfoConfig(size, &root, rank, &config, &comm);
    printf("%d %s\n", result, result ? aclGetRecentErrMsg() : "");
}
