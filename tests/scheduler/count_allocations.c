// Preloaded, it counts the whole process's calls to glibc's allocator.
#include <stdatomic.h>
#include <stddef.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

static atomic_long count;

long allocations(void) { return count; }
void* malloc(size_t bytes) { return ++count, __libc_malloc(bytes); }
void* calloc(size_t items, size_t bytes) { return ++count, __libc_calloc(items, bytes); }
void* realloc(void* old, size_t bytes) { return ++count, __libc_realloc(old, bytes); }
void* aligned_alloc(size_t alignment, size_t bytes) { return ++count, __libc_memalign(alignment, bytes); }
int posix_memalign(void** block, size_t alignment, size_t bytes) {
  return (*block = aligned_alloc(alignment, bytes)) ? 0 : 12;
}
