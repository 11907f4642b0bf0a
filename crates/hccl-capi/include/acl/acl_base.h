/* The runtime's handles, result codes and element types. */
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
HCCL_RS_CODE ACL_ERROR_INVALID_FILE = 100003;
HCCL_RS_CODE ACL_ERROR_WRITE_FILE = 100004;
HCCL_RS_CODE ACL_ERROR_INVALID_FILE_SIZE = 100005;
HCCL_RS_CODE ACL_ERROR_PARSE_FILE = 100006;
HCCL_RS_CODE ACL_ERROR_FILE_MISSING_ATTR = 100007;
HCCL_RS_CODE ACL_ERROR_FILE_ATTR_INVALID = 100008;
HCCL_RS_CODE ACL_ERROR_INVALID_DUMP_CONFIG = 100009;
HCCL_RS_CODE ACL_ERROR_INVALID_PROFILING_CONFIG = 100010;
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

/* No public source numbers these three, so use their names. The first is for work that an abort or
 * a suspension has dropped. The others are faults of Ascend's memory, and are never returned. */
HCCL_RS_CODE ACL_ERROR_RT_STREAM_ABORT = 507900;
HCCL_RS_CODE ACL_ERROR_RT_DEVICE_MTE_ERROR = 507901;
HCCL_RS_CODE ACL_ERROR_RT_DEVICE_MEM_ERROR = 507902;

#undef HCCL_RS_CODE

typedef enum aclDataType {
    ACL_DT_UNDEFINED = -1,
    ACL_FLOAT = 0,
    ACL_FLOAT16 = 1,
    ACL_INT8 = 2,
    ACL_INT32 = 3,
    ACL_UINT8 = 4,
    ACL_INT16 = 6,
    ACL_UINT16 = 7,
    ACL_UINT32 = 8,
    ACL_INT64 = 9,
    ACL_UINT64 = 10,
    ACL_DOUBLE = 11,
    ACL_BOOL = 12,
    ACL_STRING = 13,
    ACL_COMPLEX64 = 16,
    ACL_COMPLEX128 = 17,
    ACL_BF16 = 27,
    ACL_INT4 = 29,
    ACL_UINT1 = 30,
    ACL_COMPLEX32 = 33,
    ACL_HIFLOAT8 = 34,
    ACL_FLOAT8_E5M2 = 35,
    ACL_FLOAT8_E4M3FN = 36,
    ACL_FLOAT8_E8M0 = 37,
    ACL_FLOAT6_E3M2 = 38,
    ACL_FLOAT6_E2M3 = 39,
    ACL_FLOAT4_E2M1 = 40,
    ACL_FLOAT4_E1M2 = 41
} aclDataType;

/* Layouts of tensors. No function here takes one. */
typedef enum aclFormat {
    ACL_FORMAT_UNDEFINED = -1,
    ACL_FORMAT_NCHW = 0,
    ACL_FORMAT_NHWC = 1,
    ACL_FORMAT_ND = 2,
    ACL_FORMAT_NC1HWC0 = 3,
    ACL_FORMAT_FRACTAL_Z = 4,
    ACL_FORMAT_NC1HWC0_C04 = 12,
    ACL_FORMAT_HWCN = 16,
    ACL_FORMAT_NDHWC = 27,
    ACL_FORMAT_FRACTAL_NZ = 29,
    ACL_FORMAT_NCDHW = 30,
    ACL_FORMAT_NDC1HWC0 = 32,
    ACL_FRACTAL_Z_3D = 33,
    ACL_FORMAT_NC = 35,
    ACL_FORMAT_NCL = 47
} aclFormat;

/* The bits of an IEEE 754 half-precision number. */
typedef uint16_t aclFloat16;

/* In bytes: 1 for a type of fewer than 8 bits, and 0 for ACL_STRING or an unknown type. */
size_t aclDataTypeSize(aclDataType dataType);
float aclFloat16ToFloat(aclFloat16 value);
/* Rounds to nearest, with ties to even. */
aclFloat16 aclFloatToFloat16(float value);

/* The sentence of this thread's latest failed call, HCCL's included, or null if there is none.
 * It is valid until the thread's next failure. */
const char *aclGetRecentErrMsg(void);

#ifdef __cplusplus
}
#endif
#endif
