/* The runtime subset that HCCL programs need. Profiling is apart, in acl_prof.h. */
#ifndef HCCL_RS_ACL_H
#define HCCL_RS_ACL_H

#include "acl_base.h"
#include "acl_rt.h"

#endif
