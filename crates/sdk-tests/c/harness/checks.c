#include "harness.h"

static const char *recent_message(void) {
    const char *message = aclGetRecentErrMsg();
    return message ? message : "";
}

void check(bool holds, const char *place) {
    if (holds) return;
    fprintf(stderr, "%s does not hold\n", place);
    _exit(1);
}

void check_equal(long long found, long long expected, const char *place) {
    if (found == expected) return;
    fprintf(stderr, "%s gave %lld, not %lld (latest message: %s)\n", place, found, expected,
            recent_message());
    _exit(1);
}

void print_no_errors(void) { OK(setenv("ASCEND_GLOBAL_LOG_LEVEL", "4", 1)); }

void check_message(int code, int expected, const char *words, const char *place) {
    if (expected != ANY_CODE) check_equal(code, expected, place);
    const char *message = recent_message();
    if (code == 0 || strchr(message, ' ') == NULL || strstr(message, words) == NULL) {
        fprintf(stderr, "%s gave %d and \"%s\", not a failure with \"%s\"\n", place, code, message,
                words);
        _exit(1);
    }
}

void check_failure(int code, int expected, const char *words, const char *place) {
    check_message(code, expected, words, place);
    /* The Rust side matches these lines with the library's own. */
    dprintf(STDOUT_FILENO, "%s\n", recent_message());
}

static bool find_warning(const char *words) {
    FILE *printed = fopen("/proc/self/fd/2", "r");
    CHECK(printed != NULL);
    char line[4096];
    bool is_found = false;
    while (!is_found && fgets(line, sizeof line, printed))
        is_found = strstr(line, "stall warning") && strstr(line, words);
    if (is_found) dprintf(STDOUT_FILENO, "%s", line);
    fclose(printed);
    return is_found;
}

void await_warning(const char *words) { EVENTUALLY(find_warning(words)); }

/* A failure that involves peers may show in the call that queues the work, or only later. */
int or_synchronize(int code, aclrtStream stream) {
    return code != 0 ? code : aclrtSynchronizeStream(stream);
}
