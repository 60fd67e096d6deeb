/* The C interface of a tunemill bundle. It needs libmodel.so and the bundle's weights.
 *
 * Any number of threads may call one open model, and a process may fork after opening it.
 * A function that fails returns NULL or -1, and tunemill_last_error then says why. */
#ifndef TUNEMILL_MODEL_H
#define TUNEMILL_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Data at a multiple of this address is read or written in place. Other data is copied. */
#define TUNEMILL_ALIGNMENT 64

typedef struct tunemill_model tunemill_model;

/* A size that may change from call to call. max is INT64_MAX if rows are independent along it. */
typedef struct {
    const char *name;
    int64_t min, max;
} tunemill_dimension;

typedef struct {
    const char *name;
    const char *dtype; /* as PyTorch names it: "float32", "int64", "bool" */
    size_t item_size;
    int rank;
    const int64_t *shape;  /* -1 where the size may change from call to call */
    const int *dimensions; /* for each axis of an input, an index into the dimensions, or -1 */
} tunemill_tensor_info;

typedef struct {
    int input_count, output_count, dimension_count;
    const tunemill_tensor_info *inputs, *outputs;
    const tunemill_dimension *dimensions;
} tunemill_signature;

/* Data is dense and in row-major order. Inputs are never written to. */
typedef struct {
    const void *data;
    const char *dtype;
    int rank;
    const int64_t *shape;
} tunemill_input;

/* Memory that the caller provides. It must not overlap an input or another output. */
typedef struct {
    void *data;
    size_t bytes;
} tunemill_output;

/* Checks the processor and the weights in the folder `bundle`, and loads them. With 0 threads, a
 * call uses as many as the bundle was tuned for, or as the process may use if that is fewer. */
tunemill_model *tunemill_open(const char *bundle, int threads);

/* It stays valid for as long as the library is loaded. */
const tunemill_signature *tunemill_describe(const tunemill_model *model);

/* The most threads that a call uses. */
int tunemill_threads(const tunemill_model *model);

/* Why the bundle's answers should not be trusted, or NULL if it passed the accuracy gate or has
 * no checks.json. */
const char *tunemill_warning(const tunemill_model *model);

/* Writes the sizes of output number `output`, for inputs of these shapes, to `shape`, which must
 * have room for that output's rank. The inputs' data is not read. */
int tunemill_output_shape(const tunemill_model *model, const tunemill_input *inputs,
                          int input_count, int output, int64_t *shape);

/* Returns 0 once the outputs hold the answer. After a failure they hold nothing of use. */
int tunemill_run(tunemill_model *model, const tunemill_input *inputs, int input_count,
                 const tunemill_output *outputs, int output_count);

/* The calling thread's last failure: the cause, then the fix. */
const char *tunemill_last_error(void);

/* No call may be running. NULL is ignored. */
void tunemill_close(tunemill_model *model);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
