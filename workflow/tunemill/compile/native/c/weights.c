/* Loads a file of weights into memory that all of a user's processes share.
 *
 * Mapping the file itself would share it too, but whoever overwrote the file would then change a
 * running model or crash it, and the pages would be small. System V segments are used because one
 * that is marked as removed can still be found, and goes away with the last process that has it. */
#include "runtime.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* since Linux 6.1; earlier ones refuse it, and the pages stay small */
#endif

#define SMALLEST_SHARED ((size_t)1 << 20) /* a machine has only 4,096 segments */
#define CHUNK ((size_t)256 << 10)
#define LOCK_ATTEMPTS 5000 /* 2 ms apart */

/* A segment holds the weights, and after them their checksum, which is written last. */
static size_t segment_bytes(const WeightFile *file) { return file->bytes + sizeof(Checksum); }

static bool read_fully(int descriptor, char *into, size_t bytes, size_t offset) {
    while (bytes) {
        ssize_t got = pread(descriptor, into, bytes, (off_t)offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return false;
        into += got, offset += (size_t)got, bytes -= (size_t)got;
    }
    return true;
}

static Checksum add_to_checksum(Checksum sums, const char *data, size_t bytes) {
    size_t at = 0;
    for (uint32_t word; at + sizeof word <= bytes; at += sizeof word) {
        memcpy(&word, data + at, sizeof word);
        sums.sum_of_sums += sums.sum += word;
    }
    if (at < bytes) {
        uint32_t word = 0;
        memcpy(&word, data + at, bytes - at);
        sums.sum_of_sums += sums.sum += word;
    }
    return sums;
}

static bool read_and_check(int descriptor, const WeightFile *file, char *into) {
    Checksum sums = {0, 0};
    for (size_t at = 0; at < file->bytes; at += CHUNK) {
        size_t bytes = file->bytes - at < CHUNK ? file->bytes - at : CHUNK;
        if (!read_fully(descriptor, into + at, bytes, at)) return false;
        sums = add_to_checksum(sums, into + at, bytes);
    }
    return !memcmp(&sums, &file->checksum, sizeof sums);
}

static bool equals_file(int descriptor, const WeightFile *file, const char *data) {
    char *chunk = malloc(CHUNK);
    bool is_equal = chunk;
    for (size_t at = 0; is_equal && at < file->bytes; at += CHUNK) {
        size_t bytes = file->bytes - at < CHUNK ? file->bytes - at : CHUNK;
        is_equal = read_fully(descriptor, chunk, bytes, at) && !memcmp(chunk, data + at, bytes);
    }
    free(chunk);
    return is_equal;
}

/* At a multiple of HUGE_PAGE, which Linux does not choose by itself. */
static char *attach(int segment, size_t bytes, int flags) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), length = (bytes + page - 1) / page * page;
    char *room = mmap(NULL, length + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return NULL;
    size_t before = -(uintptr_t)room % HUGE_PAGE;
    if (shmat(segment, room + before, flags | SHM_REMAP) == (void *)-1) {
        munmap(room, length + HUGE_PAGE);
        return NULL;
    }
    if (before) munmap(room, before);
    munmap(room + before + length, HUGE_PAGE - before);
    return room + before;
}

static char *find_segment(int descriptor, const WeightFile *file) {
    struct shm_info usage;
    int last = shmctl(0, SHM_INFO, (struct shmid_ds *)(void *)&usage);
    for (int index = 0; index <= last; index++) {
        struct shmid_ds status;
        int segment = shmctl(index, SHM_STAT, &status);
        if (segment < 0 || status.shm_segsz != segment_bytes(file)) continue;
        if (status.shm_perm.cuid != geteuid() || status.shm_perm.mode != (SHM_DEST | 0600))
            continue;
        char *data = attach(segment, segment_bytes(file), SHM_RDONLY);
        if (!data) continue;
        bool is_whole = !memcmp(data + file->bytes, &file->checksum, sizeof(Checksum));
        if (is_whole && equals_file(descriptor, file, data)) return data;
        shmdt(data);
    }
    return NULL;
}

static char *new_segment(const WeightFile *file) {
    int segment = shmget(IPC_PRIVATE, segment_bytes(file), 0600);
    if (segment < 0) return NULL;
    char *data = attach(segment, segment_bytes(file), 0);
    shmctl(segment, IPC_RMID, NULL);
    for (size_t at = 0; data && at + HUGE_PAGE <= file->bytes; at += HUGE_PAGE) {
        data[at] = 0; /* Linux does not collapse a range that has no page yet */
        madvise(data + at, HUGE_PAGE, MADV_COLLAPSE);
    }
    return data;
}

/* Workers that start together take turns, or each would make a segment of its own. */
static void wait_for_other_loaders(int descriptor) {
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        if (!flock(descriptor, LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK) return;
        usleep(2000);
    }
}

static int damaged(const char *bundle, const WeightFile *file, const char *fault) {
    return fail("the bundle %s is damaged: %s %s; copy or compile it again", bundle, file->name,
                fault);
}

static int load(int descriptor, const char *bundle, const WeightFile *file, Weights *weights) {
    struct stat status;
    if (fstat(descriptor, &status) || (size_t)status.st_size != file->bytes)
        return damaged(bundle, file, "does not match its checksum");
    if (file->bytes >= SMALLEST_SHARED) {
        wait_for_other_loaders(descriptor);
        *weights = (Weights){find_segment(descriptor, file), true};
        if (weights->data) return 0;
        weights->data = new_segment(file);
    }
    if (!weights->data) *weights = (Weights){allocate(file->bytes), false};
    if (!weights->data) return -1;
    if (!read_and_check(descriptor, file, weights->data))
        return damaged(bundle, file, "does not match its checksum");
    if (weights->is_shared) {
        memcpy(weights->data + file->bytes, &file->checksum, sizeof(Checksum));
        mprotect(weights->data, segment_bytes(file), PROT_READ);
    }
    return 0;
}

/* `weights` starts zeroed, and must be unloaded even if this fails. */
int load_weights(const char *bundle, const WeightFile *file, Weights *weights) {
    char path[PATH_MAX] = "";
    append(path, sizeof path, "%s/%s", bundle, file->name);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0 && errno == ENOENT && !access(bundle, F_OK))
        return damaged(bundle, file, "is missing");
    if (descriptor < 0)
        return fail("%s cannot be read (%s); give the bundle's folder", path, strerror(errno));
    int status = load(descriptor, bundle, file, weights);
    flock(descriptor, LOCK_UN); /* a child that was forked meanwhile has the descriptor too */
    close(descriptor);
    return status;
}

void unload_weights(const Weights *weights) {
    if (!weights->is_shared)
        free(weights->data);
    else if (weights->data)
        shmdt(weights->data);
}
