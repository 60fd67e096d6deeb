/* The interface of model.h: everything that a caller gives is checked here. */
#include "runtime.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MOST_THREADS 4096
#define EXPORTED __attribute__((visibility("default")))

struct tunemill_model {
    const Entry *entry;
    Runtime *runtime;
};

typedef struct {
    char text[256];
} Text;

/* As Python prints a tuple. With `names`, a dimension's name stands for its size. */
static Text describe_shape(int rank, const int64_t *shape, const int *dimensions,
                           const tunemill_dimension *names) {
    Text out = {"("};
    for (int at = 0; at < rank; at++) {
        if (names && dimensions[at] >= 0)
            append(out.text, sizeof out.text, "%s%s", at ? ", " : "", names[dimensions[at]].name);
        else
            append(out.text, sizeof out.text, "%s%" PRId64, at ? ", " : "", shape[at]);
    }
    append(out.text, sizeof out.text, "%s)", rank == 1 && !names ? "," : "");
    return out;
}

static int wrong_shape(const tunemill_signature *signature, int input,
                       const tunemill_input *given) {
    const tunemill_tensor_info *info = &signature->inputs[input];
    bool is_dynamic = signature->dimension_count;
    Text has = describe_shape(given->rank, given->shape, NULL, NULL);
    Text takes = describe_shape(info->rank, info->shape, info->dimensions,
                                is_dynamic ? signature->dimensions : NULL);
    return fail("the input %s has shape %s, and the bundle takes %s%s; %s", info->name, has.text,
                is_dynamic ? "" : "only ", takes.text,
                is_dynamic ? "reshape it" : "pad or resize it, or compile one for that shape");
}

static int wrong_size(const char *input, const tunemill_input *given, int axis,
                      const tunemill_dimension *dimension, int64_t earlier, const char *source) {
    Text has = describe_shape(given->rank, given->shape, NULL, NULL), why = {""};
    const char *fix = "pad or cut it, or compile a bundle with a wider range";
    if (source) {
        append(why.text, sizeof why.text, "but it is %" PRId64 " in %s", earlier, source);
        fix = "make them agree";
    } else if (dimension->max == INT64_MAX) {
        append(why.text, sizeof why.text, "and the bundle takes %" PRId64 " or more",
               dimension->min);
    } else {
        append(why.text, sizeof why.text, "and the bundle takes %" PRId64 " to %" PRId64,
               dimension->min, dimension->max);
    }
    return fail("the input %s has shape %s, so %s is %" PRId64 ", %s; %s", input, has.text,
                dimension->name, given->shape[axis], why.text, fix);
}

/* Checks the inputs' types and shapes, and finds each dimension's size. */
static int find_sizes(const tunemill_signature *signature, const tunemill_input *inputs, int count,
                      int64_t *sizes) {
    if (count != signature->input_count || (count && !inputs))
        return fail("%d inputs were given; the model takes %d", inputs ? count : 0,
                    signature->input_count);
    const char *sources[signature->dimension_count + 1];
    memset(sources, 0, sizeof sources);
    for (int input = 0; input < count; input++) {
        const tunemill_tensor_info *info = &signature->inputs[input];
        const tunemill_input *given = &inputs[input];
        if (!given->dtype || (given->rank > 0 && !given->shape))
            return fail("the input %s has no dtype or no shape; fill in both", info->name);
        if (strcmp(given->dtype, info->dtype))
            return fail("the input %s has dtype %s; convert it to %s", info->name, given->dtype,
                        info->dtype);
        if (given->rank != info->rank) return wrong_shape(signature, input, given);
        for (int axis = 0; axis < info->rank; axis++)
            if (info->dimensions[axis] < 0 && given->shape[axis] != info->shape[axis])
                return wrong_shape(signature, input, given);
        for (int axis = 0; axis < info->rank; axis++) {
            int at = info->dimensions[axis];
            if (at < 0) continue;
            const tunemill_dimension *dimension = &signature->dimensions[at];
            int64_t size = given->shape[axis];
            if (size < dimension->min || size > dimension->max)
                return wrong_size(info->name, given, axis, dimension, 0, NULL);
            if (sources[at] && size != sizes[at])
                return wrong_size(info->name, given, axis, dimension, sizes[at], sources[at]);
            if (!sources[at]) sizes[at] = size, sources[at] = info->name;
        }
    }
    return 0;
}

/* Returns the output's bytes, or SIZE_MAX if they are too many to count. */
static size_t find_shape(const Graph *graph, const tunemill_tensor_info *info, int output,
                         const int64_t *sizes, int64_t *shape) {
    const Layout *layout = &graph->layouts[output];
    size_t bytes = info->item_size;
    for (int axis = 0; axis < info->rank; axis++) shape[axis] = 1;
    for (const Factor *each = layout->factors; each < layout->factors + layout->factor_count;
         each++) {
        double size = tables.evaluate(each->formula, sizes);
        if (size >= 0x1p53 || __builtin_mul_overflow(bytes, (size_t)size, &bytes) ||
            __builtin_mul_overflow(shape[each->axis], (int64_t)size, &shape[each->axis]))
            return SIZE_MAX;
    }
    return bytes;
}

static int no_model(void) { return fail("the model is NULL; give what tunemill_open returned"); }

int tunemill_output_shape(const tunemill_model *model, const tunemill_input *inputs,
                          int input_count, int output, int64_t *shape) {
    if (!model) return no_model();
    const tunemill_signature *signature = &model->entry->signature;
    if (output < 0 || output >= signature->output_count)
        return fail("there is no output %d; the model has %d", output, signature->output_count);
    const tunemill_tensor_info *info = &signature->outputs[output];
    if (info->rank && !shape) return fail("shape is NULL; give room for %d sizes", info->rank);
    int64_t sizes[signature->dimension_count + 1];
    if (find_sizes(signature, inputs, input_count, sizes)) return -1;
    if (find_shape(first_piece(model->entry, sizes).graph, info, output, sizes, shape) == SIZE_MAX)
        return fail("%s would be larger than any memory; check the inputs' shapes", info->name);
    return 0;
}

static int check_memory(const Request *request, int output_count) {
    const tunemill_signature *signature = &request->entry->signature;
    for (int at = 0; at < signature->input_count; at++)
        if (!request->inputs[at].data && request->first.graph->inputs[at].bytes)
            return fail("the input %s has no data; point it at some", signature->inputs[at].name);
    if (output_count != signature->output_count || (output_count && !request->outputs))
        return fail("%d outputs were given; the model has %d", request->outputs ? output_count : 0,
                    signature->output_count);
    for (int at = 0; at < output_count; at++) {
        const tunemill_tensor_info *info = &signature->outputs[at];
        int64_t shape[info->rank + 1];
        size_t needed = find_shape(request->first.graph, info, at, request->sizes, shape);
        size_t given = request->outputs[at].data ? request->outputs[at].bytes : 0;
        if (given < needed || needed == SIZE_MAX)
            return fail("%s has room for %zu bytes and needs %zu; see tunemill_output_shape",
                        info->name, given, needed);
    }
    return 0;
}

int tunemill_run(tunemill_model *model, const tunemill_input *inputs, int input_count,
                 const tunemill_output *outputs, int output_count) {
    if (!model) return no_model();
    const Entry *entry = model->entry;
    Runtime *runtime = model->runtime;
    int64_t sizes[entry->signature.dimension_count + 1];
    if (find_sizes(&entry->signature, inputs, input_count, sizes)) return -1;
    Request request = {entry, inputs,        outputs, sizes, first_piece(entry, sizes),
                       NULL,  runtime->times};
    if (check_memory(&request, output_count)) return -1;
    request.context = acquire_context(runtime, request.first.graph->is_parallel);
    if (!request.context) return -1;
    int status = run_in_team(request.context->team, request.context->threads, dispatch, &request);
    release_context(request.context);
    return status;
}

static int check_instructions(const char *bundle) {
    Text missing = {""};
    for (int at = 0; at < tables.feature_count; at++)
        if (!has_instructions(tables.features[at]))
            append(missing.text, sizeof missing.text, ", %s", tables.features[at]);
    if (!missing.text[0]) return 0;
    return fail(
        "the bundle %s needs instructions that this processor lacks (%s); compile it for "
        "this machine",
        bundle, missing.text + 2);
}

/* The result is the first of an array that has one model for each entry. */
tunemill_model *tunemill_open(const char *bundle, int threads) {
    if (!bundle) return fail("the bundle is NULL; give its folder"), NULL;
    if (threads < 0 || threads > MOST_THREADS)
        return fail("threads is %d; give at most %d, or 0 for the default", threads, MOST_THREADS),
               NULL;
    if (check_instructions(bundle)) return NULL;
    tunemill_model *models = calloc(tables.entry_count, sizeof *models);
    Runtime *runtime = calloc(1, sizeof *runtime);
    Weights *weights = calloc(tables.file_count + 1, sizeof *weights);
    if (!models || !runtime || !weights) {
        free(models), free(runtime), free(weights);
        return fail("there is no memory to open the bundle %s; free some", bundle), NULL;
    }
    for (int at = 0; at < tables.entry_count; at++)
        models[at] = (tunemill_model){&tables.entries[at], runtime};
    runtime->threads = threads ? threads : tables.threads;
    runtime->has_own_count = threads;
    count_cpus(runtime);
    runtime->weights = weights;
    runtime->warning = accuracy_warning(bundle);
    register_runtime(runtime);
    for (int at = 0; at < tables.file_count; at++)
        if (load_weights(bundle, &tables.files[at], &weights[at]))
            return tunemill_close(models), NULL;
    return models;
}

void tunemill_close(tunemill_model *model) {
    if (!model) return;
    Runtime *runtime = model->runtime;
    unregister_runtime(runtime);
    /* Once the library is unloaded, nothing would stop them before a fork. */
    if (runtime->threads > 1) stop_openmp_threads();
    for (int at = 0; at < tables.file_count; at++) unload_weights(&runtime->weights[at]);
    free(runtime->weights);
    free(runtime);
    free(model);
}

const tunemill_signature *tunemill_describe(const tunemill_model *model) {
    return model ? &model->entry->signature : (no_model(), NULL);
}

int tunemill_threads(const tunemill_model *model) {
    return model ? model->runtime->threads : no_model();
}

const char *tunemill_warning(const tunemill_model *model) {
    return model ? model->runtime->warning : NULL;
}

/* The rest is for runtime/library.py, and may change. */

/* One step of a bundle that has PyTorch steps too. It is closed with `model`. */
EXPORTED tunemill_model *tunemill_step(tunemill_model *model, const char *name) {
    for (int at = 0; at < tables.entry_count; at++)
        if (!strcmp(tables.entries[at].name, name)) return &model[at];
    return fail("the library has no step %s; compile the bundle again", name), NULL;
}

/* A file of weights as it was loaded, or NULL if no kernel reads it. */
EXPORTED const void *tunemill_weights(const tunemill_model *model, const char *name) {
    for (int at = 0; at < tables.file_count; at++)
        if (!strcmp(tables.files[at].name, name)) return model->runtime->weights[at].data;
    return NULL;
}

/* From now on, calls add to `times`, which follows kernels.json. Only one may run at a time. */
EXPORTED void tunemill_time_kernels(tunemill_model *model, KernelTime *times) {
    model->runtime->times = times;
}
