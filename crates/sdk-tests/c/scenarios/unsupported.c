/* Calls that mean nothing here say so. */

#include "../harness/harness.h"

TEST(switching_nics_succeeds_as_hccl_does_where_it_cannot_apply) {
    HcclComm comm = alone().comm;
    OK(HcclCommWorkingDevNicSet(comm, &(uint32_t){0}, &(bool){true}, 1));
    FAILS_WITH(HCCL_E_PARA, HcclCommWorkingDevNicSet(comm, &(uint32_t){5}, &(bool){true}, 1), "5");
}

TEST(some_types_cannot_be_reduced) {
    Rank me = alone();
    const HcclDataType types[] = {HCCL_DATA_TYPE_HIF8, HCCL_DATA_TYPE_FP8E8M0};
    int32_t *buffer = blank(4);
    for (size_t i = 0; i < LENGTH(types); i++) {
        FAILS_WITH(HCCL_E_NOT_SUPPORT,
                   HcclAllReduce(buffer, buffer, 1, types[i], SUM, me.comm, NULL), "");
    }
}

TEST(saturating_arithmetic_is_not_supported) {
    alone();
    FAILS_WITH(ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
               aclrtSetDeviceSatMode(ACL_RT_OVERFLOW_MODE_SATURATION), "");
}
