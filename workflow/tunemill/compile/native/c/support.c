/* Errors, memory, small files and the clock. */
#include "runtime.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

static _Thread_local char last_error[PATH_MAX];

const char *tunemill_last_error(void) { return last_error; }

int fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(last_error, sizeof last_error, format, values);
    va_end(values);
    return -1;
}

void append(char *text, size_t capacity, const char *format, ...) {
    size_t length = strlen(text);
    va_list values;
    va_start(values, format);
    vsnprintf(text + length, capacity - length, format, values);
    va_end(values);
}

/* Kernels report a failure through these two functions of TVM's. */
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    fail("a kernel raised %s: ", kind);
    for (int part = 0; part < count; part++)
        if (parts[part]) append(last_error, sizeof last_error, "%s", parts[part]);
}

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) {
    TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

void *allocate(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, bytes < HUGE_PAGE ? 128 : HUGE_PAGE, bytes ? bytes : 1)) {
        fail("%zu bytes could not be allocated; free some memory, or make fewer calls at once",
             bytes);
        return NULL;
    }
    if (bytes >= HUGE_PAGE) madvise(memory, bytes - bytes % HUGE_PAGE, MADV_HUGEPAGE);
    return memory;
}

char *read_text(const char *folder, const char *name) {
    char path[PATH_MAX] = "", *text = NULL;
    append(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return NULL;
    size_t capacity = 0;
    bool is_empty = getdelim(&text, &capacity, '\0', file) < 0;
    fclose(file);
    if (is_empty && text) text[0] = '\0';
    return text;
}

int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}
