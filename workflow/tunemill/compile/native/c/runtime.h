/* What the runtime's files offer each other. None of it is exported. */
#ifndef TUNEMILL_RUNTIME_H
#define TUNEMILL_RUNTIME_H

#define _GNU_SOURCE
#include <sched.h>

#include "tables.h"

#define HUGE_PAGE ((size_t)2 << 20)

/* support.c */
int fail(const char *format, ...) __attribute__((format(printf, 1, 2))); /* returns -1 */
void append(char *text, size_t capacity, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void *allocate(size_t bytes);                          /* aligned for kernels, and not zeroed */
char *read_text(const char *folder, const char *name); /* NULL if it cannot be read */
int64_t nanoseconds(void);

/* instructions.c */
bool has_instructions(const char *name);

/* cpus.c */
int usable_cpus(cpu_set_t *cpus);
int cgroup_cpus(const char *root);

/* weights.c */
typedef struct {
    char *data;
    bool is_shared;
} Weights;

int load_weights(const char *bundle, const WeightFile *file, Weights *weights);
void unload_weights(const Weights *weights);

/* checks.c */
const char *accuracy_warning(const char *bundle);

/* openmp.c */
typedef struct {
    void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void), (*team_size)(void), (*places)(void);
} OpenMp;

const OpenMp *usable_openmp(void); /* NULL unless the calling thread can start a parallel region */
bool is_main_thread(void);
bool openmp_binds_threads(void);
void add_openmp_places(cpu_set_t *cpus);
void stop_openmp_threads(void);
void openmp_before_fork(void);
void openmp_after_fork(bool is_child);

/* workspace.c */
typedef struct {
    int count;
    struct Block *blocks;
} Workspace;

void use_workspace(Workspace *workspace); /* for the kernels that the calling thread runs */
void free_workspace(Workspace *workspace);

/* team.c */
typedef struct Team Team;

Team *new_team(int threads, const cpu_set_t *cpus);
int run_in_team(Team *team, int threads, int (*body)(void *), void *data);
void limit_launches(Team *team, int threads); /* until it is called again; 0 for no limit */
void forget_workers(Team *team);
void free_team(Team *team);

/* contexts.c */
typedef struct {
    int64_t nanoseconds, calls;
} KernelTime;

/* What one running call needs for itself. */
typedef struct Context {
    struct Context *next;
    int threads; /* 0 while no call has it */
    Team *team;
    char **bases;
    Tensor *tensors;
    Any *arguments;
} Context;

/* One opening of the bundle. */
typedef struct Runtime {
    struct Runtime *next;
    int threads, budget;
    bool has_own_count; /* the caller chose `threads` */
    bool was_forked;    /* since the CPUs were counted */
    double callers;     /* a moving average of the calls that run at once */
    cpu_set_t cpus;
    Weights *weights;
    Context *contexts;
    KernelTime *times;
    const char *warning;
} Runtime;

void count_cpus(Runtime *runtime);
void register_runtime(Runtime *runtime);
void unregister_runtime(Runtime *runtime);
Context *acquire_context(Runtime *runtime, bool is_parallel);
void release_context(Context *context);

/* graph.c */
int run_graph(const Graph *graph, const tunemill_signature *signature, Context *context,
              KernelTime *times);

/* routes.c */
typedef struct {
    const Graph *graph;
    int64_t rows, count; /* along the split dimension: `count` runs of `rows` each */
} Piece;

Piece first_piece(const Entry *entry, const int64_t *sizes);
Piece next_piece(const Entry *entry, const int64_t *sizes, int64_t rows_left);

/* dispatch.c */
typedef struct {
    const Entry *entry;
    const tunemill_input *inputs;
    const tunemill_output *outputs;
    const int64_t *sizes;
    Piece first;
    Context *context;
    KernelTime *times;
} Request;

int dispatch(void *request);

#endif
