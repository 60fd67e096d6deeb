/* Serves a checked call of any size from static graphs: cut, pad, run, trim and join. */
#include "runtime.h"

#include <string.h>

typedef struct {
    int64_t count;              /* how many elements to copy along this axis */
    int64_t to_size, from_size; /* the two arrays' sizes */
    int64_t to_start, from_start;
} Axis;

/* Copies a box from one row-major array to another. */
static void copy_box(char *to, const char *from, const Axis *axes, int rank, size_t item_size) {
    size_t to_stride = item_size, from_stride = item_size;
    bool is_dense = true;
    for (int at = 1; at < rank; at++) {
        to_stride *= axes[at].to_size, from_stride *= axes[at].from_size;
        is_dense &= axes[at].count == axes[at].to_size && axes[at].count == axes[at].from_size;
    }
    Axis first = rank ? axes[0] : (Axis){1, 1, 1, 0, 0};
    if (!to_stride || !first.count) return;
    to += first.to_start * to_stride, from += first.from_start * from_stride;
    if (is_dense)
        memcpy(to, from, first.count * to_stride);
    else
        for (int64_t at = 0; at < first.count; at++)
            copy_box(to + at * to_stride, from + at * from_stride, axes + 1, rank - 1, item_size);
}

static void pad_input(const Request *request, int input, Piece piece, int64_t start, char *to) {
    const tunemill_tensor_info *info = &request->entry->signature.inputs[input];
    const tunemill_input *given = &request->inputs[input];
    Axis axes[info->rank + 1], *split = NULL;
    bool is_padded = false;
    for (int at = 0; at < info->rank; at++) {
        int dimension = info->dimensions[at];
        int64_t size = given->shape[at],
                room = dimension < 0 ? size : piece.graph->sizes[dimension];
        axes[at] = (Axis){size, room, size, 0, 0};
        if (dimension >= 0 && dimension == request->entry->split)
            *(split = &axes[at]) = (Axis){piece.rows, room, size, 0, start};
        else
            is_padded |= room != size;
    }
    if (is_padded) memset(to, 0, piece.graph->inputs[input].bytes);
    copy_box(to, given->data, axes, info->rank, info->item_size);
    /* Spare rows repeat the last one: nothing masks them, and zeros might fail a guard. */
    for (int64_t row = piece.rows; split && row < split->to_size; row++) {
        *split = (Axis){1, split->to_size, split->from_size, row, start + piece.rows - 1};
        copy_box(to, given->data, axes, info->rank, info->item_size);
    }
}

/* An output that lacks the split dimension is whole, and the same, in every piece. */
static void trim_output(const Request *request, int output, Piece piece, int64_t start,
                        const char *from) {
    const Layout *layout = &piece.graph->layouts[output];
    Axis axes[layout->factor_count + 1];
    for (int at = 0; at < layout->factor_count; at++) {
        Factor factor = layout->factors[at];
        int64_t size = (int64_t)tables.evaluate(factor.formula, request->sizes);
        int64_t room = (int64_t)tables.evaluate(factor.formula, piece.graph->sizes);
        axes[at] = factor.is_split ? (Axis){piece.rows, size, room, start, 0}
                                   : (Axis){size, size, room, 0, 0};
    }
    copy_box(request->outputs[output].data, from, axes, layout->factor_count,
             request->entry->signature.outputs[output].item_size);
}

static bool is_aligned(const void *data) {
    return data && (uintptr_t)data % TUNEMILL_ALIGNMENT == 0;
}

static int run_piece(const Request *request, Piece piece, int64_t start) {
    const tunemill_signature *signature = &request->entry->signature;
    const Graph *graph = piece.graph;
    char *arena = request->context->bases[0];
    char **inputs = request->context->bases + 1 + tables.file_count;
    char **outputs = inputs + signature->input_count + graph->scalar_count;
    int64_t sizes[signature->dimension_count + 1];
    bool fits = true;
    for (int at = 0; at < signature->dimension_count; at++) {
        sizes[at] = at == request->entry->split ? piece.rows : request->sizes[at];
        fits &= request->sizes[at] == graph->sizes[at] && sizes[at] == graph->sizes[at];
    }
    for (int at = 0; at < signature->input_count + graph->scalar_count; at++) {
        inputs[at] = arena + graph->inputs[at].offset;
        if (at >= signature->input_count) continue;
        if (fits && is_aligned(request->inputs[at].data))
            inputs[at] = (char *)request->inputs[at].data;
        else
            pad_input(request, at, piece, start, inputs[at]);
    }
    graph->write_scalars(sizes, (void *const *)inputs + signature->input_count);
    for (int at = 0; at < signature->output_count; at++) {
        char *given = request->outputs[at].data;
        outputs[at] = fits && is_aligned(given) ? given : arena + graph->outputs[at].offset;
    }
    if (run_graph(graph, signature, request->context, request->times)) return -1;
    for (int at = 0; at < signature->output_count; at++)
        if (outputs[at] != request->outputs[at].data)
            trim_output(request, at, piece, start, outputs[at]);
    return 0;
}

int dispatch(void *data) {
    const Request *request = data;
    const Entry *entry = request->entry;
    int64_t rows = entry->split < 0 ? 1 : request->sizes[entry->split], start = 0;
    for (Piece piece = request->first;; piece = next_piece(entry, request->sizes, rows - start)) {
        for (int64_t run = 0; run < piece.count; run++, start += piece.rows)
            if (run_piece(request, piece, start)) return -1;
        if (start == rows) return 0;
    }
}
