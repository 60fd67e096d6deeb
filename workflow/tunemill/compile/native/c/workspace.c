/* The scratch memory that kernels ask for. It is kept, so that later calls allocate nothing. */
#include "runtime.h"

#include <stdlib.h>

struct Block {
    void *memory;
    size_t bytes;
    bool in_use;
};

static _Thread_local Workspace *current;

void use_workspace(Workspace *workspace) {
    current = workspace;
    /* A kernel that failed has not released its blocks. */
    for (int at = 0; at < workspace->count; at++) workspace->blocks[at].in_use = false;
}

void free_workspace(Workspace *workspace) {
    for (int at = 0; at < workspace->count; at++) free(workspace->blocks[at].memory);
    free(workspace->blocks);
}

static void *take_block(int device_type, int device_id, uint64_t bytes, int type_code, int bits) {
    (void)device_type, (void)device_id, (void)type_code, (void)bits;
    Workspace *workspace = current;
    int at = 0;
    while (at < workspace->count && workspace->blocks[at].in_use) at++;
    if (at == workspace->count) {
        struct Block *blocks = realloc(workspace->blocks, (at + 1) * sizeof *blocks);
        if (!blocks) return NULL;
        blocks[workspace->count++] = (struct Block){NULL, 0, false};
        workspace->blocks = blocks;
    }
    struct Block *block = &workspace->blocks[at];
    if (!block->memory || block->bytes < bytes) {
        free(block->memory);
        *block = (struct Block){allocate(bytes), bytes, false};
    }
    block->in_use = block->memory;
    return block->memory;
}

static int release_block(int device_type, int device_id, void *memory) {
    (void)device_type, (void)device_id;
    for (int at = 0; at < current->count; at++)
        if (current->blocks[at].memory == memory) current->blocks[at].in_use = false;
    return 0;
}

/* Kernels call through these pointers, which TVM's own runtime would set. */
void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = take_block;
int (*__TVMBackendFreeWorkspace)(int, int, void *) = release_block;
