/* Whether this processor has an instruction set, by the names of targets/instructions.py. */
#include "runtime.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that Linux must save for a set to be usable, as bits of XCR0. */
enum { YMM = 0x06, ZMM = 0xe6 };
#define EXTENDED 0x80000001

static const struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, state;
} sets[] = {
    {"sse2", 1, 0, EDX, 26, 0},
    {"sse3", 1, 0, ECX, 0, 0},
    {"ssse3", 1, 0, ECX, 9, 0},
    {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},
    {"movbe", 1, 0, ECX, 22, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"fma", 1, 0, ECX, 12, YMM},
    {"avx", 1, 0, ECX, 28, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},
    {"lzcnt", EXTENDED, 0, ECX, 5, 0},
    {"sse4a", EXTENDED, 0, ECX, 6, 0},
    {"xop", EXTENDED, 0, ECX, 11, YMM},
    {"fma4", EXTENDED, 0, ECX, 16, YMM},
    {"tbm", EXTENDED, 0, ECX, 21, 0},
    {"bmi", 7, 0, EBX, 3, 0},
    {"avx2", 7, 0, EBX, 5, YMM},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512ifma", 7, 0, EBX, 21, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},
    {"avx512vbmi2", 7, 0, ECX, 6, ZMM},
    {"gfni", 7, 0, ECX, 8, 0},
    {"avx512vnni", 7, 0, ECX, 11, ZMM},
    {"avx512bitalg", 7, 0, ECX, 12, ZMM},
    {"avx512vpopcntdq", 7, 0, ECX, 14, ZMM},
    {"avx512fp16", 7, 0, EDX, 23, ZMM},
    {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avx512bf16", 7, 1, EAX, 5, ZMM},
};

static bool has_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return words[word] >> bit & 1;
}

static unsigned saved_state(void) {
    unsigned low = 0, high;
    if (has_bit(1, 0, ECX, 27)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has_set(size_t at) {
    return has_bit(sets[at].leaf, sets[at].subleaf, sets[at].word, sets[at].bit) &&
           (saved_state() & sets[at].state) == sets[at].state;
}

#else
#include <sys/auxv.h>

/* AArch64's. A bundle for any other architecture names no sets. */
static const struct {
    const char *name;
    unsigned long word, bit;
} sets[] = {
    {"neon", AT_HWCAP, 1},     {"lse", AT_HWCAP, 8},      {"fullfp16", AT_HWCAP, 10},
    {"rdm", AT_HWCAP, 12},     {"dotprod", AT_HWCAP, 20}, {"sve", AT_HWCAP, 22},
    {"fp16fml", AT_HWCAP, 23}, {"sve2", AT_HWCAP2, 1},    {"i8mm", AT_HWCAP2, 13},
    {"bf16", AT_HWCAP2, 14},
};

static bool has_set(size_t at) { return getauxval(sets[at].word) >> sets[at].bit & 1; }
#endif

bool has_instructions(const char *name) {
    for (size_t at = 0; at < sizeof sets / sizeof *sets; at++)
        if (!strcmp(sets[at].name, name)) return has_set(at);
    return false;
}
