// A result and all that it leads to are one chain of blocks, so that one function frees any of them.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

typedef struct block {
    struct block *next;
    void (*release)(void *owned);
    _Alignas(max_align_t) char bytes[];
} block;

static block *unowned;

static _Noreturn void out_of_memory(void) {
    fputs("error: the experiment is out of its own memory\n", stderr);
    exit(1);
}

static size_t bytes_of(size_t count, size_t size) {
    // Half of the address space leaves room for a header.
    if (size && count > SIZE_MAX / 2 / size) out_of_memory();
    return count * size;
}

void *fth_resize(void *memory, size_t count, size_t size) {
    memory = realloc(memory, bytes_of(count, size) + 1);
    if (!memory) out_of_memory();
    return memory;
}

void *fth_part(size_t count, size_t size) {
    block *part = calloc(1, sizeof(block) + bytes_of(count, size) + 1);
    if (!part) out_of_memory();
    part->next = unowned;
    unowned = part;
    return part->bytes;
}

/// The host allocates the strings and lists of a result here. As parts, its strings end with a zero byte.
__attribute__((export_name("cabi_realloc"))) void *cabi_realloc(void *old, size_t old_size, size_t align, size_t size) {
    (void)align;
    void *part = fth_part(size, 1);
    return old_size ? memcpy(part, old, old_size < size ? old_size : size) : part;
}

void *fth_own(const void *value, size_t size, void (*release)(void *owned)) {
    void *owned = memcpy(fth_part(size, 1), value, size);
    unowned->release = release;
    unowned = NULL;
    return owned;
}

void fthost_free(const void *owned) {
    if (!owned) return;
    block *owner = (block *)((const char *)owned - offsetof(block, bytes));
    if (owner->release) owner->release(owner->bytes);
    for (block *next; owner; owner = next) {
        next = owner->next;
        free(owner);
    }
}

void fthost_free_variable(void *variable) {
    void *owned;
    memcpy(&owned, variable, sizeof owned);
    fthost_free(owned);
}
