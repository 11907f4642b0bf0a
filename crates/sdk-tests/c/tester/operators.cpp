#include "tester.h"

Call::Call(const Job &job, Operator which, const Type &type, HcclReduceOp op, size_t size)
    : job(job), which(which), type(type), op(op) {
    size_t count = (size + type.bytes - 1) / type.bytes;
    bool is_whole =
        which == Operator::AllReduce || which == Operator::Reduce || which == Operator::Broadcast;
    bool gathers = which == Operator::AllGather || which == Operator::AllGatherV;
    bool exchanges = which >= Operator::AlltoAll;
    block = is_whole ? count : (count + job.ranks - 1) / job.ranks;
    send_count = is_whole || gathers ? block : block * job.ranks;
    receive_count = gathers || exchanges ? block * job.ranks : block;
}

HcclResult Call::enqueue(void *send, void *receive) const {
    // Long enough for AlltoAllVC's matrix.
    std::vector<unsigned long long> counts(job.ranks * job.ranks, block), places;
    for (int rank = 0; rank < job.ranks; rank++) places.push_back(rank * block);
    const void *each = counts.data(), *at = places.data();
    HcclDataType code = type.code;
    HcclComm comm = job.comm;
    aclrtStream stream = job.stream;
    int root = job.options.root;
    switch (which) {
    case Operator::AllReduce: return HcclAllReduce(send, receive, block, code, op, comm, stream);
    case Operator::Reduce: return HcclReduce(send, receive, block, code, op, root, comm, stream);
    case Operator::ReduceScatter:
        return HcclReduceScatter(send, receive, block, code, op, comm, stream);
    case Operator::ReduceScatterV:
        return HcclReduceScatterV(send, each, at, receive, block, code, op, comm, stream);
    case Operator::Broadcast: return HcclBroadcast(send, block, code, root, comm, stream);
    case Operator::Scatter: return HcclScatter(send, receive, block, code, root, comm, stream);
    case Operator::AllGather: return HcclAllGather(send, receive, block, code, comm, stream);
    case Operator::AllGatherV:
        return HcclAllGatherV(send, block, receive, each, at, code, comm, stream);
    case Operator::AlltoAll:
        return HcclAlltoAll(send, block, code, receive, block, code, comm, stream);
    case Operator::AlltoAllV:
        return HcclAlltoAllV(send, each, at, code, receive, each, at, code, comm, stream);
    default: return HcclAlltoAllVC(send, each, code, receive, code, comm, stream);
    }
}

int Call::expected(size_t index) const {
    size_t own_block = job.rank * block;
    switch (which) {
    case Operator::AllReduce:
    case Operator::Reduce: return reduction_of(type, op, job.ranks, index);
    case Operator::ReduceScatter:
    case Operator::ReduceScatterV: return reduction_of(type, op, job.ranks, own_block + index);
    case Operator::Broadcast: return input_of(job.options.root, index);
    case Operator::Scatter: return input_of(job.options.root, own_block + index);
    case Operator::AllGather:
    case Operator::AllGatherV: return input_of(index / block, index % block);
    default: return input_of(index / block, own_block + index % block);
    }
}
