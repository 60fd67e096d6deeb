/* Runs a tunemill bundle once, on raw files: dense, row-major and in the model's dtypes.
 *
 *     cc example.c -L. -lmodel -Wl,-rpath,'$ORIGIN' -o example
 *     ./example .                            lists the inputs and outputs
 *     ./example . input0.bin output0.bin     a file for each input, then for each output
 *
 * Dynamic dimensions follow from the files' sizes. If several sizes fit, add some, as in batch=2.
 */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static const tunemill_signature *signature;
static tunemill_model *model;

static void stop(const char *format, ...) {
    va_list values;
    va_start(values, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, values);
    fputs("\n", stderr);
    va_end(values);
    tunemill_close(model);
    exit(1);
}

static void *allocate(size_t bytes) {
    void *memory =
        aligned_alloc(TUNEMILL_ALIGNMENT, (bytes / TUNEMILL_ALIGNMENT + 1) * TUNEMILL_ALIGNMENT);
    if (!memory) stop("%zu bytes could not be allocated", bytes);
    return memory;
}

static void *read_file(const char *path, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    long size =
        file && fgetc(file) >= EOF && !ferror(file) && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
    if (size < 0) stop("%s cannot be read; give a file of raw values", path);
    rewind(file);
    void *data = allocate(*bytes = (size_t)size);
    if (fread(data, 1, *bytes, file) != *bytes) stop("%s cannot be read", path);
    fclose(file);
    return data;
}

static void print_tensor(FILE *to, const tunemill_tensor_info *info, const int64_t *shape) {
    fprintf(to, "%s: %s[", info->name, info->dtype);
    for (int axis = 0; axis < info->rank; axis++) {
        int dimension = info->dimensions[axis];
        fputs(axis ? ", " : "", to);
        if (shape[axis] >= 0)
            fprintf(to, "%" PRId64, shape[axis]);
        else
            fputs(dimension < 0 ? "?" : signature->dimensions[dimension].name, to);
    }
    fputs("]\n", to);
}

static void print_signature(FILE *to) {
    for (int at = 0; at < signature->input_count; at++)
        fputs("in  ", to), print_tensor(to, &signature->inputs[at], signature->inputs[at].shape);
    for (int at = 0; at < signature->output_count; at++)
        fputs("out ", to), print_tensor(to, &signature->outputs[at], signature->outputs[at].shape);
}

/* Whether the files can have these sizes. A size of 0 is not known yet. */
static int can_fit(const size_t *file_bytes, const int64_t *sizes) {
    for (int input = 0; input < signature->input_count; input++) {
        const tunemill_tensor_info *info = &signature->inputs[input];
        size_t bytes = info->item_size;
        int is_known = 1;
        for (int axis = 0; axis < info->rank; axis++) {
            int dimension = info->dimensions[axis];
            if (dimension >= 0 && !sizes[dimension])
                is_known = 0;
            else
                bytes *= (size_t)(dimension < 0 ? info->shape[axis] : sizes[dimension]);
        }
        if (is_known || !bytes ? file_bytes[input] != bytes : file_bytes[input] % bytes != 0)
            return 0;
    }
    return 1;
}

/* Counts the ways to fill in the unknown sizes from `at` on, and leaves the last in `found`. */
static int count_ways(const size_t *file_bytes, size_t largest, int64_t *sizes, int at,
                      int64_t *found) {
    if (!can_fit(file_bytes, sizes)) return 0;
    while (at < signature->dimension_count && sizes[at]) at++;
    if (at == signature->dimension_count) {
        memcpy(found, sizes, (size_t)at * sizeof *sizes);
        return 1;
    }
    const tunemill_dimension *range = &signature->dimensions[at];
    int ways = 0;
    for (sizes[at] = range->min; sizes[at] <= range->max && (size_t)sizes[at] <= largest;
         sizes[at]++)
        if (sizes[at]) ways += count_ways(file_bytes, largest, sizes, at + 1, found);
    sizes[at] = 0;
    return ways;
}

/* Takes an argument such as batch=2. */
static int is_size(const char *argument, int64_t *sizes) {
    for (int at = 0; at < signature->dimension_count; at++) {
        size_t length = strlen(signature->dimensions[at].name);
        if (strncmp(argument, signature->dimensions[at].name, length) || argument[length] != '=')
            continue;
        char *end;
        sizes[at] = strtoll(argument + length + 1, &end, 10);
        if (*end || sizes[at] < 1)
            stop("%s gives no size; write a positive whole number", argument);
        return 1;
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 2) stop("usage: %s BUNDLE INPUT... OUTPUT... [DIMENSION=SIZE...]", argv[0]);
    if (!(model = tunemill_open(argv[1], 0))) stop("%s", tunemill_last_error());
    if (tunemill_warning(model)) fprintf(stderr, "warning: %s\n", tunemill_warning(model));
    signature = tunemill_describe(model);
    if (argc == 2) {
        print_signature(stdout);
        tunemill_close(model);
        return 0;
    }
    int input_count = signature->input_count, output_count = signature->output_count,
        path_count = 0;
    int64_t given[signature->dimension_count + 1], sizes[signature->dimension_count + 1];
    const char *paths[argc];
    memset(given, 0, sizeof given);
    for (int at = 2; at < argc; at++)
        if (!is_size(argv[at], given)) paths[path_count++] = argv[at];
    if (path_count != input_count + output_count) {
        print_signature(stderr);
        for (int at = 0; at < path_count; at++)
            if (strchr(paths[at], '=')) stop("%s names none of the dimensions above", paths[at]);
        stop("%d files were given; give one for each of the %d tensors above", path_count,
             input_count + output_count);
    }

    tunemill_input inputs[input_count + 1];
    size_t file_bytes[input_count + 1], largest = 0;
    for (int at = 0; at < input_count; at++) {
        inputs[at].data = read_file(paths[at], &file_bytes[at]);
        if (file_bytes[at] > largest) largest = file_bytes[at];
    }
    int ways = count_ways(file_bytes, largest, given, 0, sizes);
    if (ways != 1) print_signature(stderr);
    if (ways > 1)
        stop("the files' sizes fit several shapes; add the one that you mean, as %s=SIZE",
             signature->dimensions[0].name);
    if (ways < 1)
        stop("the files' sizes fit no shape that the bundle takes; check their shapes and dtypes");
    for (int at = 0; at < input_count; at++) {
        const tunemill_tensor_info *info = &signature->inputs[at];
        int64_t *shape = allocate((size_t)info->rank * sizeof *shape);
        for (int axis = 0; axis < info->rank; axis++)
            shape[axis] =
                info->dimensions[axis] < 0 ? info->shape[axis] : sizes[info->dimensions[axis]];
        inputs[at] = (tunemill_input){inputs[at].data, info->dtype, info->rank, shape};
    }

    tunemill_output outputs[output_count + 1];
    for (int at = 0; at < output_count; at++) {
        const tunemill_tensor_info *info = &signature->outputs[at];
        int64_t shape[info->rank + 1];
        if (tunemill_output_shape(model, inputs, input_count, at, shape))
            stop("%s", tunemill_last_error());
        size_t bytes = info->item_size;
        for (int axis = 0; axis < info->rank; axis++) bytes *= (size_t)shape[axis];
        outputs[at] = (tunemill_output){allocate(bytes), bytes};
        print_tensor(stdout, info, shape);
    }
    if (tunemill_run(model, inputs, input_count, outputs, output_count))
        stop("%s", tunemill_last_error());

    for (int at = 0; at < output_count; at++) {
        FILE *file = fopen(paths[input_count + at], "wb");
        if (!file || fwrite(outputs[at].data, 1, outputs[at].bytes, file) != outputs[at].bytes ||
            fclose(file))
            stop("%s cannot be written", paths[input_count + at]);
        free(outputs[at].data);
    }
    for (int at = 0; at < input_count; at++)
        free((void *)inputs[at].data), free((void *)inputs[at].shape);
    tunemill_close(model);
    return 0;
}
