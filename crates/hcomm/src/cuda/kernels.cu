// Copying and reducing device memory, with the bits of the processor's kernels.
//
// `cargo xtask ptx` compiles this into kernels.ptx. The tests compile it for the host, so it uses
// no intrinsic but a fence: the arithmetic that they check is all there is.
//
// Memory is the limit, so the reduction is an argument and each type has just one kernel.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

enum Reduction : u32 { SUM, PRODUCT, MIN, MAX, AVERAGE, AND, OR, XOR };

struct Job {
    u64 outputs[32];
    u64 inputs[32];
    u64 bytes;
    u64 guard;
    u32 output_count;
    u32 input_count;
    Reduction reduction;
    u32 divisor;
    u32 is_signed;
};

template <class To, class From> static __device__ To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// A kind of number says how its `Bits` in memory become a `Total`, how totals combine, and how they
// go back. Every order is the minimum's once some bits are flipped, and `flip` says which.

template <class Stored, class Register> struct Integer {
    using Bits = Stored;
    using Total = Register;
    static constexpr Bits SIGN = Bits(1) << (8 * sizeof(Bits) - 1);

    static __device__ Bits flip(const Job &job) {
        Bits sign = job.is_signed ? SIGN : 0;
        return job.reduction == MIN ? sign : job.reduction == MAX ? ~sign : 0;
    }
    static __device__ Total widen(Bits bits) { return bits; }
    static __device__ Total least(Total a, Total b) { return a < b ? a : b; }
    static __device__ Bits narrow(Total total, Bits flip) { return total ^ flip; }
};

template <class Stored, class Number, class NumberBits> struct Float {
    using Bits = Stored;
    using Total = Number;
    static constexpr Bits SIGN = Bits(1) << (8 * sizeof(Bits) - 1);

    static __device__ Bits flip(const Job &job) { return job.reduction == MAX ? SIGN : 0; }
    // The two picks differ only for a NaN or for zeros of opposite sign. Setting more bits leaves a
    // NaN a NaN, and makes the zero negative.
    static __device__ Total least(Total a, Total b) {
        NumberBits one = same_bits<NumberBits>(a < b ? a : b);
        return same_bits<Total>(one | same_bits<NumberBits>(b < a ? b : a));
    }
    static __device__ Total divide(Total total, const Job &job) { return total / job.divisor; }
};

template <class Bits, class Total, Bits CANONICAL_NAN> struct Native : Float<Bits, Total, Bits> {
    static __device__ Total widen(Bits bits) { return same_bits<Total>(bits); }
    static __device__ Bits narrow(Total total, Bits flip) {
        return total != total ? CANONICAL_NAN : same_bits<Bits>(total) ^ flip;
    }
};

// Drops the low `count` bits, rounding to nearest even.
static __device__ u32 round_off(u32 bits, u32 count) {
    return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

struct Bf16 : Float<u16, float, u32> {
    static __device__ float widen(u16 bits) { return same_bits<float>(u32(bits) << 16); }
    static __device__ u16 narrow(float total, u16 flip) {
        return total != total ? 0x7fc0 : round_off(same_bits<u32>(total), 16) ^ flip;
    }
};

struct F16 : Float<u16, float, u32> {
    static constexpr u32 BIAS_GAP = (127 - 15) << 23;
    static constexpr u32 LEAST_NORMAL = BIAS_GAP + (1 << 23);
    static constexpr u32 LEAST_OVERFLOW = 0x477ff000;

    static __device__ float widen(u16 bits) {
        u32 moved = u32(bits & SIGN) << 16 | u32(bits & ~SIGN) << 13;
        bool is_finite = (bits & 0x7c00) != 0x7c00;
        // Multiplying changes the exponent's bias, and normalises a subnormal.
        return same_bits<float>(is_finite ? moved : moved | 0x7f800000) * 0x1p112f;
    }
    static __device__ u16 narrow(float total, u16 flip) {
        u32 bits = same_bits<u32>(total), size = bits & 0x7fffffff;
        // The last place of a half is the least subnormal, so adding one rounds as needed.
        u32 subnormal = same_bits<u32>(same_bits<float>(size) + 0.5f) - same_bits<u32>(0.5f);
        u32 finite = size < LEAST_NORMAL ? subnormal : round_off(size - BIAS_GAP, 13);
        u32 rounded = (bits >> 16 & SIGN) | (size < LEAST_OVERFLOW ? finite : 0x7c00);
        return total != total ? 0x7e00 : rounded ^ flip;
    }
};

constexpr u64 VECTOR_BYTES = 16;

// What one instruction loads or stores.
template <class Bits, int LANES> struct alignas(sizeof(Bits) * LANES) Pack {
    Bits lanes[LANES];
};

template <class Unit> static __device__ void store(const Job &job, u64 offset, Unit value) {
#pragma unroll 1
    for (u32 output = 0; output < job.output_count; output++) {
        *(Unit *)(job.outputs[output] + offset) = value;
    }
}

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

template <class Kind, int LANES> static __device__ void fold_at(const Job &job, u64 offset) {
    using Bits = typename Kind::Bits;
    using Total = typename Kind::Total;
    using Packed = Pack<Bits, LANES>;
    const Bits flip = Kind::flip(job);

    Total total[LANES], next[LANES];
    Packed packed = *(const Packed *)(job.inputs[0] + offset);
    EACH_LANE total[lane] = Kind::widen(packed.lanes[lane] ^ flip);
#pragma unroll 1
    for (u32 input = 1; input < job.input_count; input++) {
        packed = *(const Packed *)(job.inputs[input] + offset);
        EACH_LANE next[lane] = Kind::widen(packed.lanes[lane] ^ flip);
        if (job.reduction == SUM || job.reduction == AVERAGE) {
            EACH_LANE total[lane] += next[lane];
        } else if (job.reduction == PRODUCT) {
            EACH_LANE total[lane] *= next[lane];
        } else if (job.reduction == MIN || job.reduction == MAX) {
            EACH_LANE total[lane] = Kind::least(total[lane], next[lane]);
        } else if constexpr (Total(0.5) == 0) {
            // An or is the exclusive or of the other two.
            Total both = job.reduction == XOR ? 0 : -1, one = job.reduction == AND ? 0 : -1;
            EACH_LANE total[lane] =
                (total[lane] & next[lane] & both) ^ ((total[lane] ^ next[lane]) & one);
        }
    }
    if constexpr (Total(0.5) != 0) {
        if (job.divisor != 1) EACH_LANE total[lane] = Kind::divide(total[lane], job);
    }
    EACH_LANE packed.lanes[lane] = Kind::narrow(total[lane], flip);
    store(job, offset, packed);
}

// The true mean of integers, truncated toward zero. Flipping the sign bit makes them unsigned, and
// summing their halves apart leaves room for the carries.
template <class Kind> static __device__ void mean_at(const Job &job, u64 offset) {
    using Bits = typename Kind::Bits;
    const u64 bias = job.is_signed ? Kind::SIGN : 0, count = job.input_count;
    u64 high = 0, low = 0;
#pragma unroll 1
    for (u32 input = 0; input < count; input++) {
        u64 term = *(const Bits *)(job.inputs[input] + offset) ^ bias;
        high += term >> 32;
        low += u32(term);
    }
    low += high % count << 32;
    u64 floor = (high / count << 32) + low / count;
    store<Bits>(job, offset, (floor + (floor < bias && low % count != 0)) ^ bias);
}

// The bytes that can go by packs of this size: none, unless every address is aligned for them.
static __device__ u64 packable(const Job &job, u64 size) {
    u64 addresses = 0;
#pragma unroll 1
    for (u32 output = 0; output < job.output_count; output++) addresses |= job.outputs[output];
#pragma unroll 1
    for (u32 input = 0; input < job.input_count; input++) addresses |= job.inputs[input];
    return addresses % size ? 0 : job.bytes - job.bytes % size;
}

// Deals out the bytes from `start` to `end` to all threads, `size` at a time, unless the guard is set.
template <class Visit>
static __device__ void share(const Job &job, u64 start, u64 end, u64 size, Visit visit) {
    if (job.guard && *(const u32 *)job.guard) return;
    u64 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
#pragma unroll 1
    for (u64 offset = start + thread * size; offset < end; offset += threads * size) visit(offset);
}

template <class Kind> static __device__ void fold(const Job &job) {
    constexpr u64 SIZE = sizeof(typename Kind::Bits);
    if constexpr (typename Kind::Total(0.5) == 0) {
        if (job.reduction == AVERAGE) {
            return share(job, 0, job.bytes, SIZE, [&](u64 at) { mean_at<Kind>(job, at); });
        }
    }
    u64 vectors = packable(job, VECTOR_BYTES);
    constexpr int LANES = VECTOR_BYTES / SIZE;
    share(job, 0, vectors, VECTOR_BYTES, [&](u64 at) { fold_at<Kind, LANES>(job, at); });
    share(job, vectors, job.bytes, SIZE, [&](u64 at) { fold_at<Kind, 1>(job, at); });
}

// Copies what it can from `start` on, and returns where it has got to.
template <class Unit> static __device__ u64 copy_by(const Job &job, u64 start) {
    u64 end = packable(job, sizeof(Unit));
    share(job, start, end, sizeof(Unit), [&](u64 at) {
        store(job, at, *(const Unit *)(job.inputs[0] + at));
    });
    return end;
}

#define KERNEL(name) extern "C" __global__ void name(const __grid_constant__ Job job)

KERNEL(set_guard) {
    if (threadIdx.x != 0) return;
    *(volatile u32 *)job.outputs[1] = 1;
    __threadfence_system();
    *(u32 *)job.outputs[0] = *(const volatile u32 *)job.inputs[0];
}

KERNEL(copy) { copy_by<u8>(job, copy_by<u32>(job, copy_by<Pack<u32, 4>>(job, 0))); }
KERNEL(fold_8) { fold<Integer<u8, u32>>(job); }
KERNEL(fold_16) { fold<Integer<u16, u32>>(job); }
KERNEL(fold_32) { fold<Integer<u32, u32>>(job); }
KERNEL(fold_64) { fold<Integer<u64, u64>>(job); }
KERNEL(fold_f16) { fold<F16>(job); }
KERNEL(fold_bf16) { fold<Bf16>(job); }
KERNEL(fold_f32) { fold<Native<u32, float, 0x7fc00000>>(job); }
KERNEL(fold_f64) { fold<Native<u64, double, 0x7ff8000000000000>>(job); }
