/* Lends each running call an arena and a team, and shares out the CPUs among calls.
 *
 * Contexts belong to the model and not to the calling threads, so their number is the most calls
 * that ever ran at once, however many threads come and go. */
#include "runtime.h"

#include <pthread.h>
#include <stdlib.h>

#define AVERAGED_CALLS 8

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Runtime *runtimes;

static void free_context(Context *context) {
    free_team(context->team);
    if (context->bases) free(context->bases[0]);
    free(context->bases);
    free(context->tensors);
    free(context->arguments);
    free(context);
}

static Context *new_context(const Runtime *runtime) {
    Context *context = calloc(1, sizeof *context);
    if (context) {
        context->bases = calloc(tables.most_bases, sizeof *context->bases);
        context->tensors = calloc(tables.most_arguments + 1, sizeof *context->tensors);
        context->arguments = calloc(tables.most_arguments + 1, sizeof *context->arguments);
        context->team = new_team(runtime->threads, &runtime->cpus);
        if (context->bases && context->tensors && context->arguments && context->team &&
            (context->bases[0] = allocate(tables.arena_bytes))) {
            for (int at = 0; at < tables.file_count; at++)
                context->bases[1 + at] = runtime->weights[at].data;
            return context;
        }
        free_context(context);
    }
    fail("a call needs %zu bytes, which could not be allocated; make fewer calls at once",
         tables.arena_bytes);
    return NULL;
}

/* The default number of threads never grows, since the teams are made for it. */
void count_cpus(Runtime *runtime) {
    int cpus = usable_cpus(&runtime->cpus);
    if (!runtime->has_own_count && cpus < runtime->threads) runtime->threads = cpus;
    runtime->budget = runtime->threads > cpus ? runtime->threads : cpus;
    runtime->was_forked = false;
}

/* An equal share among the calls that run now, or that have lately run at once if those are more.
 * Otherwise one call would take every CPU, and leave the next a single thread. */
static int share_of_cpus(Runtime *runtime) {
    int running = 1;
    for (Context *each = runtime->contexts; each; each = each->next) running += each->threads > 0;
    runtime->callers += (running - runtime->callers) / AVERAGED_CALLS;
    int usual = (int)(runtime->callers + 0.5);
    int share = runtime->budget / (usual > running ? usual : running);
    return share < 1 ? 1 : share < runtime->threads ? share : runtime->threads;
}

/* The first free context is taken, so later ones run only under load, with few workers. */
Context *acquire_context(Runtime *runtime, bool is_parallel) {
    pthread_mutex_lock(&lock);
    if (runtime->was_forked) count_cpus(runtime); /* a server may pin its workers after the fork */
    int threads = share_of_cpus(runtime);
    Context **link = &runtime->contexts;
    while (*link && (*link)->threads) link = &(*link)->next;
    if (!*link) *link = new_context(runtime);
    Context *context = *link;
    if (context) context->threads = is_parallel ? threads : 1;
    pthread_mutex_unlock(&lock);
    return context;
}

void release_context(Context *context) {
    pthread_mutex_lock(&lock);
    context->threads = 0;
    pthread_mutex_unlock(&lock);
}

void register_runtime(Runtime *runtime) {
    pthread_mutex_lock(&lock);
    runtime->next = runtimes;
    runtimes = runtime;
    pthread_mutex_unlock(&lock);
}

void unregister_runtime(Runtime *runtime) {
    pthread_mutex_lock(&lock);
    Runtime **link = &runtimes;
    while (*link != runtime) link = &(*link)->next;
    *link = runtime->next;
    pthread_mutex_unlock(&lock);
    for (Context *each = runtime->contexts, *next; each; each = next) {
        next = each->next;
        free_context(each);
    }
}

static void before_fork(void) {
    openmp_before_fork();
    pthread_mutex_lock(&lock);
}

static void in_parent(void) {
    pthread_mutex_unlock(&lock);
    openmp_after_fork(false);
}

/* A context that another thread was using may be in any state, so the child drops it. */
static void in_child(void) {
    for (Runtime *runtime = runtimes; runtime; runtime = runtime->next) {
        runtime->was_forked = true;
        for (Context **link = &runtime->contexts; *link;) {
            if ((*link)->threads) {
                *link = (*link)->next;
            } else {
                forget_workers((*link)->team);
                link = &(*link)->next;
            }
        }
    }
    pthread_mutex_unlock(&lock);
    openmp_after_fork(true);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}
