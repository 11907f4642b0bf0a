/* For programs that include it but call no compute operator. There are none here. */
#ifndef HCCL_RS_ACL_OP_COMPILER_H
#define HCCL_RS_ACL_OP_COMPILER_H

#include "acl.h"

#endif
