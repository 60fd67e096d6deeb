/* The constant tables that describe one bundle. tables.py writes them. */
#ifndef TUNEMILL_TABLES_H
#define TUNEMILL_TABLES_H

#include <stdbool.h>

#include "model.h"

/* DLPack's DLTensor, TVM's TVMFFIAny and its calling convention for a kernel. */
typedef struct {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct {
    int32_t type_index, padding;
    union {
        void *pointer;
        int64_t integer;
    };
} Any;

typedef int Kernel(void *module, const Any *arguments, int32_t count, Any *result);

/* The bases are the arena, each file of weights, each of a graph's inputs, then its outputs. */
typedef struct {
    int base;
    size_t offset;
} Address;

typedef struct {
    Address address;
    uint8_t type_code, bits;
    int rank;
    const int64_t *shape, *strides;
} Argument;

typedef struct {
    int kernel, threads /* at most, or 0 for all */, argument_count;
    const Argument *arguments;
} Call;

/* For an output that no kernel writes: a view, a constant, or the same tensor as another. */
typedef struct {
    Address from;
    int output;
} Copy;

/* A check that PyTorch makes inside an operator: integers lie in [low, high], or are not zero. */
typedef struct {
    Address address;
    size_t count, item_size;
    bool is_signed, forbids_zero;
    int64_t low, high;
    const char *message;
} Guard;

/* An input or output of a graph. It is copied to `offset` in the arena if it cannot stay put. */
typedef struct {
    size_t bytes, offset;
} Port;

/* One of the sizes that were flattened into an output's axis, outermost first. */
typedef struct {
    int axis, formula;
    bool is_split;
} Factor;

typedef struct {
    int factor_count;
    const Factor *factors;
} Layout;

/* A static program, and the calls that it can serve. */
typedef struct {
    int call_count, copy_count, guard_count, scalar_count;
    const Call *calls;
    const Copy *copies;
    const Guard *guards;
    const Port *inputs; /* the signature's, then scalars that tell the graph the true sizes */
    const Port *outputs;
    const Layout *layouts;
    void (*write_scalars)(const int64_t *sizes, void *const *scalars);
    const int64_t *sizes;
    const bool *is_padded;
    bool is_sample, is_parallel;
    double cost;
} Graph;

/* The whole model or, in a bundle with PyTorch steps, one of the steps between them. */
typedef struct {
    const char *name;
    tunemill_signature signature;
    int split; /* the dimension along which a call may be cut into pieces, or -1 */
    int graph_count;
    const Graph *graphs;
} Entry;

/* Fletcher's checksum: the sum of the 32-bit words, and the sum of those running sums. */
typedef struct {
    uint64_t sum, sum_of_sums;
} Checksum;

typedef struct {
    const char *name;
    size_t bytes;
    Checksum checksum;
} WeightFile;

typedef struct {
    int entry_count, file_count, feature_count, threads, most_bases, most_arguments;
    size_t arena_bytes;
    const Entry *entries;
    const WeightFile *files;
    const char *const *features;
    Kernel *const *kernels;
    double (*evaluate)(int formula, const int64_t *sizes);
} Bundle;

extern const Bundle tables;

#endif
