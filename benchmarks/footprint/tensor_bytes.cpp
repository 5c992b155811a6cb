// Preloaded, this counts the bytes of PyTorch's CPU tensors: its allocator asks posix_memalign for 64-byte alignment.
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <mutex>

extern "C" void* __libc_memalign(size_t alignment, size_t size);
extern "C" void __libc_free(void* address);

namespace {

struct Block {
    void* address;
    size_t size;
    Block* next;
};

constexpr size_t BUCKETS = 1 << 16;
Block* blocks[BUCKETS];
std::mutex lock;
size_t live, peak;

Block** bucket_of(void* address) { return &blocks[reinterpret_cast<uintptr_t>(address) / 64 % BUCKETS]; }

}  // namespace

extern "C" int posix_memalign(void** address, size_t alignment, size_t size) noexcept {
    *address = __libc_memalign(alignment, size);
    if (!*address) return ENOMEM;
    if (alignment != 64) return 0;
    auto* block = static_cast<Block*>(__libc_memalign(alignof(Block), sizeof(Block)));
    std::lock_guard<std::mutex> held(lock);
    *block = {*address, size, *bucket_of(*address)};
    *bucket_of(*address) = block;
    live += size;
    if (live > peak) peak = live;
    return 0;
}

extern "C" void free(void* address) noexcept {
    if (address && reinterpret_cast<uintptr_t>(address) % 64 == 0) {
        std::lock_guard<std::mutex> held(lock);
        Block** link = bucket_of(address);
        while (*link && (*link)->address != address) link = &(*link)->next;
        if (Block* block = *link) {
            live -= block->size;
            *link = block->next;
            __libc_free(block);
        }
    }
    __libc_free(address);
}

// Returns the live bytes, and starts a new peak from them.
extern "C" size_t tensor_bytes_restart() {
    std::lock_guard<std::mutex> held(lock);
    return peak = live;
}

extern "C" size_t tensor_bytes_peak() {
    std::lock_guard<std::mutex> held(lock);
    return peak;
}
