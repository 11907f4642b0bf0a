#include <algorithm>
#include <cstring>

#include "tester.h"

// The tester takes int128 for four bytes, which no correct library can survive.
const std::vector<Type> TYPES = {
    {"int8", HCCL_DATA_TYPE_INT8, 1, true},        {"uint8", HCCL_DATA_TYPE_UINT8, 1, true},
    {"int16", HCCL_DATA_TYPE_INT16, 2, true},      {"uint16", HCCL_DATA_TYPE_UINT16, 2, true},
    {"int32", HCCL_DATA_TYPE_INT32, 4, true},      {"uint32", HCCL_DATA_TYPE_UINT32, 4, true},
    {"int64", HCCL_DATA_TYPE_INT64, 8, true},      {"uint64", HCCL_DATA_TYPE_UINT64, 8, true},
    {"fp16", HCCL_DATA_TYPE_FP16, 2, true},        {"bfp16", HCCL_DATA_TYPE_BFP16, 2, true},
    {"fp32", HCCL_DATA_TYPE_FP32, 4, true},        {"fp64", HCCL_DATA_TYPE_FP64, 8, true},
    {"hif8", HCCL_DATA_TYPE_HIF8, 1, false},       {"fp8e4m3", HCCL_DATA_TYPE_FP8E4M3, 1, false},
    {"fp8e5m2", HCCL_DATA_TYPE_FP8E5M2, 1, false}, {"fp8e8m0", HCCL_DATA_TYPE_FP8E8M0, 1, false},
};

void store(const Type &type, void *elements, size_t index, int value) {
    // bfp16 gets the integer's own bits, as in the tester, which makes it a subnormal.
    uint64_t bits = value;
    float single = value;
    double wide = value;
    if (type.code == HCCL_DATA_TYPE_FP64) std::memcpy(&bits, &wide, sizeof wide);
    if (type.code == HCCL_DATA_TYPE_FP32 || type.code == HCCL_DATA_TYPE_FP16) {
        std::memcpy(&bits, &single, sizeof single);
    }
    if (type.code == HCCL_DATA_TYPE_FP16) bits = (bits >> 13) - ((127 - 15) << 10);
    std::memcpy(static_cast<char *>(elements) + index * type.bytes, &bits, type.bytes);
}

// From 1 to 3, so that a product over four ranks fits every type, and with no short period.
int input_of(int rank, size_t index) {
    return 1 + ((index * 8 + rank + 1) * 0x9E3779B97F4A7C15u >> 40) % 3;
}

int reduction_of(const Type &type, HcclReduceOp op, int ranks, size_t index) {
    // A product of subnormals underflows.
    if (type.code == HCCL_DATA_TYPE_BFP16 && op == HCCL_REDUCE_PROD && ranks > 1) return 0;
    int result = input_of(0, index);
    for (int rank = 1; rank < ranks; rank++) {
        int term = input_of(rank, index);
        result = op == HCCL_REDUCE_SUM    ? result + term
                 : op == HCCL_REDUCE_PROD ? result * term
                 : op == HCCL_REDUCE_MAX  ? std::max(result, term)
                                          : std::min(result, term);
    }
    return result;
}
