/* Runs one static graph, whose inputs and outputs are among the context's bases. */
#include "runtime.h"

#include <string.h>

enum { DEVICE_CPU = 1, TENSOR_POINTER = 7 }; /* kDLCPU and kTVMFFIDLTensorPtr */

static char *locate(const Context *context, Address address) {
    return context->bases[address.base] + address.offset;
}

static int call_kernel(const Call *call, Context *context) {
    for (int at = 0; at < call->argument_count; at++) {
        const Argument *argument = &call->arguments[at];
        context->tensors[at] = (Tensor){
            .data = locate(context, argument->address),
            .device_type = DEVICE_CPU,
            .rank = argument->rank,
            .type_code = argument->type_code,
            .bits = argument->bits,
            .lanes = 1,
            .shape = argument->shape,
            .strides = argument->strides,
        };
        context->arguments[at] = (Any){TENSOR_POINTER, 0, {&context->tensors[at]}};
    }
    limit_launches(context->team, call->threads);
    Any result = {0, 0, {NULL}};
    return tables.kernels[call->kernel](NULL, context->arguments, call->argument_count, &result);
}

static int64_t element(const Guard *guard, const void *data, size_t at) {
    switch (guard->item_size) {
        case 1:
            return guard->is_signed ? ((const int8_t *)data)[at] : ((const uint8_t *)data)[at];
        case 2:
            return guard->is_signed ? ((const int16_t *)data)[at] : ((const uint16_t *)data)[at];
        case 4:
            return guard->is_signed ? ((const int32_t *)data)[at]
                                    : (int64_t)((const uint32_t *)data)[at];
        default:
            return ((const int64_t *)data)[at];
    }
}

static bool holds(const Guard *guard, const void *data) {
    bool fails = false;
    for (size_t at = 0; at < guard->count; at++) {
        int64_t value = element(guard, data, at);
        fails |= guard->forbids_zero ? !value : value < guard->low || value > guard->high;
    }
    return !fails;
}

/* Kernels are safe on any values, so the guards can come last, when all of theirs are known. */
int run_graph(const Graph *graph, const tunemill_signature *signature, Context *context,
              KernelTime *times) {
    for (const Call *call = graph->calls; call < graph->calls + graph->call_count; call++) {
        int64_t started = times ? nanoseconds() : 0;
        if (call_kernel(call, context)) return -1;
        if (times) {
            times[call->kernel].nanoseconds += nanoseconds() - started;
            times[call->kernel].calls++;
        }
    }
    for (const Guard *guard = graph->guards; guard < graph->guards + graph->guard_count; guard++)
        if (!holds(guard, locate(context, guard->address)))
            return fail("%s; check the inputs", guard->message);
    char **outputs =
        context->bases + 1 + tables.file_count + signature->input_count + graph->scalar_count;
    for (const Copy *copy = graph->copies; copy < graph->copies + graph->copy_count; copy++)
        memcpy(outputs[copy->output], locate(context, copy->from),
               graph->outputs[copy->output].bytes);
    return 0;
}
