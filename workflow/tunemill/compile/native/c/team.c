/* The threads of one call. The caller leads: it runs the graph, and posts each parallel loop's
 * tasks to the workers, which spin meanwhile. A launch thus costs about as much as a barrier.
 *
 * Worker n gets task n, so it finds its part of the previous kernel's output in its own cache. The
 * leader takes back any task that has not been started, so none waits for a worker to get a CPU.
 * The workers are OpenMP's if the process has it, and otherwise threads of our own. */
#include "runtime.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#define YIELD_AFTER_NS 20000
#define SLEEP_AFTER_NS 300000
#define SLOW_REGION_NS 1000000
#define PAUSE_REGIONS_NS 200000000
#define SPINS_PER_CLOCK 32

/* TVM's TVMParallelGroupEnv and FTVMParallelLambda. */
typedef struct {
    void *barrier;
    int32_t size;
} TaskGroup;
typedef int (*Task)(int number, TaskGroup *group, void *closure);

enum { IDLE, POSTED, RUNNING, DISMISSED };

/* All that a worker reads to start a task is on one cache line. */
typedef struct {
    _Alignas(128) atomic_int state;
    atomic_bool is_asleep;
    int number, status;
    Task task;
    void *closure;
    TaskGroup group;
    Team *team;
    pthread_t thread;
    Workspace workspace;
} Member;

struct Team {
    _Alignas(128) atomic_int launches; /* sleeping workers wait on this word */
    int capacity, size, started, limit, slow_regions;
    int64_t no_regions_until;
    Member *active, *own, *borrowed; /* in each, the first stands for the leader */
    _Alignas(128) int64_t sleep_after_ns;
    const cpu_set_t *cpus;
    atomic_int leaders_cpu;
};

static _Thread_local Team *led_team;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* One step of a wait that began with `since` at 0. Returns how long it has lasted. */
static int64_t spin(unsigned step, int64_t *since) {
    relax();
    if (step % SPINS_PER_CLOCK) return 0;
    int64_t now = nanoseconds();
    if (!*since) *since = now;
    if (now - *since > YIELD_AFTER_NS) sched_yield();
    return now - *since;
}

static void sleep_until_posted(Member *member) {
    atomic_int *launches = &member->team->launches;
    atomic_store(&member->is_asleep, true);
    for (;;) {
        /* Both sides write this word, so either we see the task or the leader sees us asleep. */
        int seen = atomic_fetch_add(launches, 0);
        if (atomic_load(&member->state) != IDLE || !atomic_load(&member->is_asleep)) break;
        syscall(SYS_futex, launches, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    }
    atomic_store(&member->is_asleep, false);
}

/* Linux may wake a worker on its leader's CPU, and take many calls to move one of them. */
static void leave_leaders_cpu(const Team *team) {
    int cpu = sched_getcpu();
    cpu_set_t allowed, others;
    if (cpu < 0 || cpu != atomic_load(&team->leaders_cpu)) return;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others))
        sched_setaffinity(0, sizeof allowed, &allowed);
}

static int await_state(Member *member) {
    int64_t since = 0;
    for (unsigned step = 1;; step++) {
        int state = atomic_load_explicit(&member->state, memory_order_acquire);
        if (state != IDLE) return state;
        if (step == SPINS_PER_CLOCK) leave_leaders_cpu(member->team);
        if (spin(step, &since) > member->team->sleep_after_ns) {
            sleep_until_posted(member);
            return IDLE;
        }
    }
}

static bool claim(Member *member, int next) {
    int posted = POSTED;
    return atomic_compare_exchange_strong(&member->state, &posted, next);
}

static void run_task(Member *member) {
    member->status = member->task(member->number, &member->group, member->closure);
}

static void *work(void *data) {
    Member *member = data;
    for (int state; (state = await_state(member)) != DISMISSED;) {
        if (state != POSTED || !claim(member, RUNNING)) continue;
        use_workspace(&member->workspace);
        run_task(member);
        atomic_store_explicit(&member->state, IDLE, memory_order_release);
    }
    atomic_store(&member->state, IDLE);
    return NULL;
}

static void post(Team *team, Member *members, int size, int state) {
    for (int at = 1; at < size; at++)
        atomic_store_explicit(&members[at].state, state, memory_order_release);
    atomic_fetch_add(&team->launches, 1);
    bool must_wake = false;
    for (int at = 1; at < size; at++)
        if (atomic_load(&members[at].is_asleep)) {
            atomic_store(&members[at].is_asleep, false);
            must_wake = true;
        }
    if (!must_wake) return;
    atomic_fetch_add(&team->launches, 1); /* for a worker that is just about to wait */
    syscall(SYS_futex, &team->launches, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static int launch(Task task, void *closure, int requested_tasks) {
    (void)requested_tasks; /* TVM leaves the number to the runtime */
    Team *team = led_team;
    if (!team) return task(0, &(TaskGroup){NULL, 1}, closure);
    led_team = NULL; /* a loop inside this one runs serially */
    Member *members = team->active;
    int size = team->limit && team->limit < team->size ? team->limit : team->size;
    for (int at = 0; at < size; at++) {
        members[at].task = task;
        members[at].closure = closure;
        members[at].group.size = size;
    }
    post(team, members, size, POSTED);
    run_task(&members[0]);
    for (Member *member = members + 1; member < members + size; member++)
        if (atomic_load(&member->state) == POSTED && claim(member, IDLE)) run_task(member);
    int status = members[0].status;
    for (Member *member = members + 1; member < members + size; member++) {
        int64_t since = 0;
        for (unsigned step = 1; atomic_load(&member->state) != IDLE; step++) spin(step, &since);
        if (member->status)
            status = fail("a kernel's worker ran out of memory; make fewer calls at once");
    }
    led_team = team;
    return status;
}

void limit_launches(Team *team, int threads) {
    team->limit = threads;
}

/* Kernels call through this pointer, which TVM's own runtime would set. */
int (*__TVMBackendParallelLaunch)(Task, void *, int) = launch;

typedef struct {
    Team *team;
    const OpenMp *openmp;
    int (*body)(void *);
    void *data;
    int status;
    int64_t body_ns;
} Region;

static void lead(Region *region, Member *members, int size) {
    region->team->active = members;
    region->team->size = size;
    int cpu = sched_getcpu();
    if (atomic_load(&region->team->leaders_cpu) != cpu)
        atomic_store(&region->team->leaders_cpu, cpu);
    led_team = size > 1 ? region->team : NULL;
    use_workspace(&region->team->own[0].workspace);
    region->status = region->body(region->data);
    led_team = NULL;
}

static void join_region(void *data) {
    Region *region = data;
    Member *members = region->team->borrowed;
    int number = region->openmp->thread_number(), size = region->openmp->team_size();
    if (number) {
        work(&members[number]);
        return;
    }
    int64_t started = nanoseconds();
    lead(region, members, size);
    region->body_ns = nanoseconds() - started;
    post(region->team, members, size, DISMISSED);
}

/* The process's own threads are left to handle its signals. */
static int start_workers(Team *team, int size) {
    if (team->started >= size) return 0;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    while (team->started < size) {
        Member *member = &team->own[team->started];
        if ((error = pthread_create(&member->thread, NULL, work, member))) break;
        pthread_setaffinity_np(member->thread, sizeof *team->cpus, team->cpus);
        pthread_setname_np(member->thread, "tunemill");
        team->started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? fail("a thread could not start (%s); ask for fewer", strerror(error)) : 0;
}

/* A region starts and ends by spinning until every worker has come, which takes a time slice when
 * other work holds the CPUs. Our own workers are not waited for, so they take over for a while. */
static void run_in_region(Region *region, int threads) {
    Team *team = region->team;
    int64_t started = nanoseconds();
    region->openmp->parallel(join_region, region, (unsigned)threads, 0);
    int64_t now = nanoseconds(), waited = now - started - region->body_ns;
    team->slow_regions = waited > SLOW_REGION_NS ? team->slow_regions + 1 : 0;
    if (team->slow_regions > 1) team->no_regions_until = now + PAUSE_REGIONS_NS;
}

int run_in_team(Team *team, int threads, int (*body)(void *), void *data) {
    /* With OMP_PROC_BIND, every thread that starts a region is pinned to the first place. That
     * suits the main thread's team, but would put a server's other callers all on one CPU. */
    cpu_set_t pinned;
    bool is_widened = openmp_binds_threads() && (threads == 1 || !is_main_thread()) &&
                      !sched_getaffinity(0, sizeof pinned, &pinned) &&
                      !sched_setaffinity(0, sizeof *team->cpus, team->cpus);
    bool may_borrow = threads > 1 && !is_widened && nanoseconds() >= team->no_regions_until;
    Region region = {team, may_borrow ? usable_openmp() : NULL, body, data, -1, 0};
    if (region.openmp)
        run_in_region(&region, threads);
    else if (!start_workers(team, threads))
        lead(&region, team->own, threads);
    if (is_widened) sched_setaffinity(0, sizeof pinned, &pinned);
    return region.status;
}

Team *new_team(int threads, const cpu_set_t *cpus) {
    Team *team = allocate(sizeof(Team) + 2 * (size_t)threads * sizeof(Member));
    if (!team) return NULL;
    const char *policy = getenv("OMP_WAIT_POLICY");
    Member *members = (Member *)(void *)(team + 1);
    *team = (Team){
        .capacity = threads,
        .started = 1,
        .own = members,
        .borrowed = members + threads,
        .sleep_after_ns = policy && !strcasecmp(policy, "passive") ? 0 : SLEEP_AFTER_NS,
        .cpus = cpus,
    };
    for (int at = 0; at < 2 * threads; at++)
        members[at] = (Member){.number = at % threads, .team = team};
    return team;
}

/* In the child of a fork, which has only the thread that forked. */
void forget_workers(Team *team) {
    for (int at = 1; at < team->started; at++) atomic_store(&team->own[at].is_asleep, false);
    team->started = 1;
}

void free_team(Team *team) {
    if (!team) return;
    post(team, team->own, team->started, DISMISSED);
    for (int at = 1; at < team->started; at++) pthread_join(team->own[at].thread, NULL);
    for (int at = 0; at < 2 * team->capacity; at++) free_workspace(&team->own[at].workspace);
    free(team);
}
