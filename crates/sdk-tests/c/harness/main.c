#include "harness.h"

static struct {
    const char *name;
    void (*run)(void);
} scenarios[256];
static size_t enrolled;

void enrol(const char *name, void (*run)(void)) {
    CHECK(enrolled < LENGTH(scenarios));
    for (size_t i = 0; i < enrolled; i++) CHECK(strcmp(scenarios[i].name, name) != 0);
    scenarios[enrolled].name = name;
    scenarios[enrolled++].run = run;
}

int main(int argc, char **argv) {
    for (size_t i = 0; argc == 2 && i < enrolled; i++) {
        if (strcmp(scenarios[i].name, argv[1]) == 0) {
            scenarios[i].run();
            return 0;
        }
    }
    for (size_t i = 0; i < enrolled; i++) puts(scenarios[i].name);
    return 2;
}
