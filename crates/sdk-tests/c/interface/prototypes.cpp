// Compiles only if every prototype is exact, and links only if each has C linkage and is exported.

#include <acl/acl.h>
#include <acl/acl_prof.h>
#include <hccl/hccl.h>
#include <hccl/hccl_rank_graph.h>
#include <hccl/hccl_rs.h>

#define FUNCTION(result, name, ...) result (*address_of_##name)(__VA_ARGS__) = name;
#include "functions.inc"

int main() { return address_of_HcclGetCommConfigCapability() == HCCL_COMM_CONFIG_RESERVED ? 0 : 1; }
