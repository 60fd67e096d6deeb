/* Which of an entry's graphs serve a call, by the rule of bundle/routes.py. */
#include "runtime.h"

#include <math.h>
#include <string.h>

static bool can_serve(const Entry *entry, const Graph *graph, const int64_t *sizes) {
    for (int at = 0; at < entry->signature.dimension_count; at++) {
        bool is_padded = graph->is_padded[at] && sizes[at] < graph->sizes[at];
        if (sizes[at] != graph->sizes[at] && at != entry->split && !is_padded) return false;
    }
    return true;
}

static int64_t rows_of(const Entry *entry, const Graph *graph) {
    return entry->split < 0 ? 1 : graph->sizes[entry->split];
}

/* Either one run that holds all rows, or full runs at the best rate and then the rest. */
static double cheapest(const Entry *entry, const int64_t *sizes, int64_t rows, Piece *first) {
    double least = INFINITY, best_rate = INFINITY;
    const Graph *smaller = NULL;
    for (const Graph *graph = entry->graphs; graph < entry->graphs + entry->graph_count; graph++) {
        if (!can_serve(entry, graph, sizes)) continue;
        int64_t holds = rows_of(entry, graph);
        if (holds >= rows && graph->cost < least)
            least = graph->cost, *first = (Piece){graph, rows, 1};
        if (holds < rows && graph->cost / (double)holds < best_rate)
            best_rate = graph->cost / (double)holds, smaller = graph;
    }
    if (!smaller) return least;
    Piece full = {smaller, rows_of(entry, smaller), rows / rows_of(entry, smaller)}, rest;
    double cost = smaller->cost * (double)full.count;
    if (rows % full.rows) cost += cheapest(entry, sizes, rows % full.rows, &rest);
    if (cost < least) least = cost, *first = full;
    return least;
}

Piece next_piece(const Entry *entry, const int64_t *sizes, int64_t rows_left) {
    Piece piece = {NULL, 0, 0};
    cheapest(entry, sizes, rows_left, &piece);
    return piece;
}

/* A sample has its own graph. The sizes must be within range. */
Piece first_piece(const Entry *entry, const int64_t *sizes) {
    int64_t rows = entry->split < 0 ? 1 : sizes[entry->split];
    size_t bytes = entry->signature.dimension_count * sizeof *sizes;
    for (const Graph *graph = entry->graphs; graph < entry->graphs + entry->graph_count; graph++)
        if (graph->is_sample && !memcmp(graph->sizes, sizes, bytes)) return (Piece){graph, rows, 1};
    return next_piece(entry, sizes, rows);
}
