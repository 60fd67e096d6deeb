/* How many processors this process may keep busy. */
#include "runtime.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The number at a place in a file's line, or 0 for "max" and for a missing file. */
static long long number_in(const char *folder, const char *name, int place) {
    long long numbers[2] = {0};
    char *text = read_text(folder, name);
    if (text) sscanf(text, "%lld %lld", &numbers[0], &numbers[1]);
    free(text);
    return numbers[place];
}

static int quota_in(const char *folder, bool is_v2) {
    long long quota = number_in(folder, is_v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    long long period = number_in(folder, is_v2 ? "cpu.max" : "cpu.cfs_period_us", is_v2);
    if (quota <= 0 || period <= 0 || quota / period > INT_MAX) return INT_MAX;
    return quota < period ? 1 : (int)(quota / period);
}

/* The smallest quota of a cgroup and its ancestors. A container may see only the last of them. */
static int smallest_quota(const char *root, const char *cgroup, bool is_v2) {
    char folder[PATH_MAX] = "";
    append(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, is_v2 ? "" : "/cpu");
    char *below_mount = folder + strlen(folder);
    append(folder, sizeof folder, "%s", cgroup);
    for (int smallest = INT_MAX;;) {
        int quota = quota_in(folder, is_v2);
        if (quota < smallest) smallest = quota;
        char *last = strrchr(below_mount, '/');
        if (!last) return smallest;
        *last = '\0';
    }
}

/* The whole CPUs that cgroups allow, or INT_MAX. `root` is "" but in tests. */
int cgroup_cpus(const char *root) {
    int smallest = INT_MAX;
    char *text = read_text(root, "proc/self/cgroup"), *rest = text;
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (!line) continue;
        bool is_v2 = !*controllers, has_cpu = is_v2;
        for (char *name; (name = strsep(&controllers, ","));) has_cpu |= !strcmp(name, "cpu");
        int quota = has_cpu ? smallest_quota(root, line, is_v2) : INT_MAX;
        if (quota < smallest) smallest = quota;
    }
    free(text);
    return smallest;
}

int usable_cpus(cpu_set_t *cpus) {
    /* This fails on a machine with more CPUs than a cpu_set_t holds. */
    if (sched_getaffinity(0, sizeof *cpus, cpus)) memset(cpus, 0xff, sizeof *cpus);
    add_openmp_places(cpus);
    int quota = cgroup_cpus("");
    return quota < CPU_COUNT(cpus) ? quota : CPU_COUNT(cpus);
}
