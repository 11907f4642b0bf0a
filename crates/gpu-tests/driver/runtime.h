// The end of driver.cpp: pinned memory, copies between any two addresses, and queries.

namespace {

constexpr int STILL_BUSY = 600;

// CUDA_MEMCPY2D
struct RowCopy {
    struct {
        size_t x, y;
        unsigned memory_type;
        void *host;
        u64 start;
        void *array;
        size_t pitch;
    } from, into;
    size_t width, height;
};

// A copy needs no peer access, and takes an address that the driver does not know for the host's.
char *anywhere(u64 address, u64 bytes) {
    const Region *region = region_at(address);
    return region ? follow(region->owner, address, bytes) : reinterpret_cast<char *>(address);
}

int query(const Place &place) {
    Locked locked;
    if (has_faulted) return ILLEGAL_ADDRESS;
    return place.is_passed() ? int(SUCCESS) : STILL_BUSY;
}

}  // namespace

API cuDriverGetVersion(int *version) { return *version = 12000, SUCCESS; }

API cuDeviceGetName(char *name, int room, int) {
    return snprintf(name, room, "Simulated GPU"), SUCCESS;
}

API cuMemGetInfo_v2(size_t *free, size_t *total) {
    Locked locked;
    *free = *total = 16 * LARGEST_ALLOCATION;
    for (const Region *region = regions; region; region = region->next) {
        if (region->owner == current && region->file >= 0) *free -= region->bytes;
    }
    return SUCCESS;
}

API cuMemGetAddressRange_v2(u64 *start, size_t *bytes, u64 address) {
    Locked locked;
    const Region *region = region_at(address);
    return region ? (*start = region->address, *bytes = region->bytes, SUCCESS) : NOT_FOUND;
}

// The host and the devices see it at one address.
API cuMemHostAlloc(void **host, size_t bytes, unsigned) {
    if (bytes > LARGEST_ALLOCATION || posix_memalign(host, 4096, bytes) != 0) return OUT_OF_MEMORY;
    *static_cast<char *>(*host) = 0x55;
    Locked locked;
    add_region(*host, bytes, -1);
    return regions->address = u64(*host), SUCCESS;
}

API cuMemFreeHost(void *host) {
    cuCtxSynchronize();
    int result = cuMemHostUnregister(host);
    return free(host), result;
}

API cuMemcpyAsync(u64 into, u64 from, size_t bytes, Stream *stream) {
    auto is_on_host = [](u64 address) { return !region_at(address) || region_at(address)->file < 0; };
    Locked(), host_copies += is_on_host(into) || is_on_host(from);
    return enqueue(stream, [=] {
        return bytes == 0 || memcpy(anywhere(into, bytes), anywhere(from, bytes), bytes);
    });
}

API cuMemcpy2DAsync_v2(const RowCopy *given, Stream *stream) {
    constexpr unsigned UNIFIED = 4;
    if (given->from.memory_type != UNIFIED || given->into.memory_type != UNIFIED) return INVALID_VALUE;
    return enqueue(stream, [copy = *given] {
        for (size_t row = 0; row < copy.height; row++) {
            memcpy(anywhere(copy.into.start + row * copy.into.pitch, copy.width),
                   anywhere(copy.from.start + row * copy.from.pitch, copy.width), copy.width);
        }
        return true;
    });
}

API cuStreamQuery(Stream *stream) { return query(stream->end); }
API cuEventQuery(Event *event) { return query(event->place); }

// There is no clock, so each piece of work between the two counts as a millisecond.
API cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    if (start->context != end->context) return INVALID_HANDLE;
    if (query(start->place) || query(end->place)) return STILL_BUSY;
    return *milliseconds = float(end->place.count) - float(start->place.count), SUCCESS;
}

// These two are for the kit's probe alone. The compute capability is 7.0, and the mode the default.
API cuDeviceGetAttribute(int *value, int attribute, int) {
    return *value = attribute == 75 ? 7 : attribute != 76 && attribute != 20, SUCCESS;
}

API cuDeviceCanAccessPeer(int *can, int device, int peer) { return *can = device != peer, SUCCESS; }
