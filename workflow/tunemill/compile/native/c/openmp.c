/* The OpenMP runtime that the process has already loaded, if any, as PyTorch does.
 *
 * Its threads spin for milliseconds after each parallel region, so other threads would have to
 * compete with them. It is looked up, not linked, as many servers have none. */
#include "runtime.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAUSE_SOFT 1
#define FORKED_WITHOUT_EXEC 0x40 /* in the flags of /proc/PID/stat */
#define LOOK_UP(pointer, name) (*(void **)&(pointer) = dlsym(RTLD_DEFAULT, name))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_found;
static bool asks_for_binding;
static OpenMp openmp;
static int (*pause_all)(int);

/* GNU OpenMP waits for ever for threads that were lost in a fork. A fork that happens while this
 * library is loaded stops them first. After an earlier one, the main thread may have lost some. */
static bool main_thread_may_hang;
static _Thread_local enum { UNKNOWN, SAFE, MAY_HANG } this_thread;

static bool find_openmp(void) {
    if (atomic_load(&is_found)) return true;
    OpenMp found;
    int (*found_pause)(int);
    if (!LOOK_UP(found.parallel, "GOMP_parallel")) return false;
    if (!LOOK_UP(found.thread_number, "omp_get_thread_num")) return false;
    if (!LOOK_UP(found.team_size, "omp_get_num_threads")) return false;
    if (!LOOK_UP(found.places, "omp_get_num_places")) return false;
    if (!LOOK_UP(found_pause, "omp_pause_resource_all")) return false;
    pthread_mutex_lock(&lock);
    if (!atomic_load(&is_found)) openmp = found, pause_all = found_pause;
    atomic_store(&is_found, true);
    pthread_mutex_unlock(&lock);
    return true;
}

static bool was_forked(void) {
    unsigned flags = FORKED_WITHOUT_EXEC;
    char *text = read_text("/proc/self", "stat"), *after_name = text ? strrchr(text, ')') : NULL;
    if (after_name) sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
    free(text);
    return flags & FORKED_WITHOUT_EXEC;
}

static bool is_mapped(const char *maps, uintptr_t start) {
    char line[32];
    snprintf(line, sizeof line, "\n%08llx-", (unsigned long long)start);
    return strstr(maps, line);
}

/* A parent that forked this process has the dynamic linker at the same address. */
static bool parent_never_loaded_openmp(void) {
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d", (int)getppid());
    char *maps = read_text(folder, "maps");
    Dl_info library;
    bool never = maps && is_mapped(maps, getauxval(AT_BASE)) &&
                 dladdr(dlsym(RTLD_DEFAULT, "GOMP_parallel"), &library) &&
                 !is_mapped(maps, (uintptr_t)library.dli_fbase);
    free(maps);
    return never;
}

__attribute__((constructor)) static void look_at_the_process(void) {
    asks_for_binding =
        getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY");
    main_thread_may_hang = find_openmp() && was_forked() && !parent_never_loaded_openmp();
}

bool is_main_thread(void) {
    return syscall(SYS_gettid) == getpid();
}

/* A failed look-up is slow, so there is none unless the environment asks for binding. */
bool openmp_binds_threads(void) {
    return asks_for_binding && find_openmp() && openmp.places() > 0;
}

const OpenMp *usable_openmp(void) {
    if (!this_thread) this_thread = main_thread_may_hang && is_main_thread() ? MAY_HANG : SAFE;
    return this_thread == SAFE && find_openmp() ? &openmp : NULL;
}

/* With OMP_PROC_BIND, OpenMP has pinned this thread, and only its places tell what was allowed. */
void add_openmp_places(cpu_set_t *cpus) {
    int (*places)(void), (*size)(int);
    void (*members)(int, int *);
    if (!LOOK_UP(places, "omp_get_num_places") || !LOOK_UP(size, "omp_get_place_num_procs") ||
        !LOOK_UP(members, "omp_get_place_proc_ids"))
        return;
    for (int place = 0; place < places(); place++) {
        int ids[size(place) + 1];
        members(place, ids);
        for (int at = 0; at < size(place); at++) CPU_SET(ids[at], cpus);
    }
}

/* The calling thread's. OpenMP starts new ones when it next needs them. */
void stop_openmp_threads(void) {
    if (usable_openmp()) pause_all(PAUSE_SOFT);
}

void openmp_before_fork(void) {
    stop_openmp_threads();
    pthread_mutex_lock(&lock);
}

void openmp_after_fork(bool is_child) {
    if (is_child) main_thread_may_hang = this_thread == MAY_HANG;
    pthread_mutex_unlock(&lock);
}
