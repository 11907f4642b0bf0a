#ifndef EXAMPLES_CHECK_H
#define EXAMPLES_CHECK_H

#include <stdio.h>
#include <stdlib.h>

/* Both interfaces return 0 on success. On failure the library has already printed the reason. */
#define CHECK(call)                                                                  \
    do {                                                                             \
        int code = (int)(call);                                                      \
        if (code != 0) {                                                             \
            fprintf(stderr, "%s:%d: %s gave %d\n", __FILE__, __LINE__, #call, code); \
            exit(EXIT_FAILURE);                                                      \
        }                                                                            \
    } while (0)

#endif
