/* The runtime's handles and result codes. */
#ifndef HCCL_RS_ACL_BASE_H
#define HCCL_RS_ACL_BASE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int aclError;

/* Handles are checked: a destroyed or made-up one gives ACL_ERROR_RT_INVALID_HANDLE. */
typedef void *aclrtStream; /* Null is the default stream of the thread's context. */
typedef void *aclrtEvent;
typedef void *aclrtContext;
typedef void *aclrtDrvMemHandle; /* Memory that has no address yet. */
typedef void *aclmdlRI;          /* A captured graph. */

#ifdef __GNUC__
#define HCCL_RS_CODE static const int __attribute__((unused))
#else
#define HCCL_RS_CODE static const int
#endif

HCCL_RS_CODE ACL_SUCCESS = 0;
HCCL_RS_CODE ACL_ERROR_NONE = 0; /* The older name. */

/* The caller's mistakes. */
HCCL_RS_CODE ACL_ERROR_INVALID_PARAM = 100000;
HCCL_RS_CODE ACL_ERROR_UNINITIALIZE = 100001;
HCCL_RS_CODE ACL_ERROR_REPEAT_INITIALIZE = 100002;
HCCL_RS_CODE ACL_ERROR_RT_PARAM_INVALID = 107000;
HCCL_RS_CODE ACL_ERROR_RT_INVALID_DEVICEID = 107001;
HCCL_RS_CODE ACL_ERROR_RT_CONTEXT_NULL = 107002;
HCCL_RS_CODE ACL_ERROR_RT_STREAM_CONTEXT = 107003;
HCCL_RS_CODE ACL_ERROR_RT_INVALID_HANDLE = 107017;

/* What this machine cannot give. */
HCCL_RS_CODE ACL_ERROR_RT_FEATURE_NOT_SUPPORT = 207000;
HCCL_RS_CODE ACL_ERROR_RT_MEMORY_ALLOCATION = 207001;

/* Work that has failed, a peer's loss included, or has not finished. */
HCCL_RS_CODE ACL_ERROR_RT_INTERNAL_ERROR = 507000;
HCCL_RS_CODE ACL_ERROR_RT_EVENT_NOT_COMPLETE = 507006;
HCCL_RS_CODE ACL_ERROR_RT_STREAM_SYNC_TIMEOUT = 507046;

#undef HCCL_RS_CODE

/* The sentence of this thread's latest failed call, HCCL's included, or null if there is none.
 * It is valid until the thread's next failure. */
const char *aclGetRecentErrMsg(void);

#ifdef __cplusplus
}
#endif
#endif
