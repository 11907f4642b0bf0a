/* Uses the libraries as a ctypes client does: by name, with nothing linked. */

#include <acl/acl.h>
#include <dlfcn.h>
#include <hccl/hccl.h>
#include <stdio.h>
#include <stdlib.h>

static void *find(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    void *function = handle ? dlsym(handle, name) : NULL;
    if (function == NULL) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
    /* Its state must survive this. */
    dlclose(handle);
    return function;
}

#define CALL(library, name, ...) \
    if (((__typeof__(name) *)find(library, #name))(__VA_ARGS__) != 0) exit(1)

int main(void) {
    const char *libraries[] = {"libmsprofiler.so", "libacl_rt.so", "libascendcl.so", "libhcomm.so",
                               "libhccl.so"};
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++) {
#define FUNCTION(result, name, ...) find(libraries[i], #name);
#include "functions.inc"
    }

    aclrtStream stream;
    HcclRootInfo root;
    HcclComm comm;
    char sent[] = "shared", received[sizeof sent] = "";
    CALL("libascendcl.so", aclrtSetDevice, 1);
    CALL("libacl_rt.so", aclrtCreateStream, &stream);
    CALL("libhcomm.so", HcclGetRootInfo, &root);
    CALL("libhcomm.so", HcclCommInitRootInfo, 1, &root, 0, &comm);
    CALL("libhccl.so", HcclAllGather, sent, received, sizeof sent, HCCL_DATA_TYPE_INT8, comm,
         stream);
    CALL("libascendcl.so", aclrtSynchronizeStream, stream);
    CALL("libhccl.so", HcclCommDestroy, comm);
    puts(received);
    return 0;
}
