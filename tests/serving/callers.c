/* Calls the bundle of conftest.py's dynamic Encoder as a server would, and as a careless caller
 * would. It prints each refusal, and exits with 1 at the first thing that goes wrong. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

enum { WIDTH = 256, MOST_ROWS = 5, LONGEST = 16, CALLERS = 4, CALLS = 40 };

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "%s: %s\n", #condition, tunemill_last_error()), _exit(1)
#define REFUSED(call) \
    CHECK(call);      \
    puts(tunemill_last_error())

static tunemill_model *model;
static float *expected[MOST_ROWS + 1][LONGEST + 1];

/* Every buffer has exactly its size, so that a sanitizer sees any access beyond it. */
static float *means_of(int64_t rows, int64_t length) {
    int64_t shape[] = {rows, length}, *tokens = malloc(rows * length * sizeof *tokens);
    for (int at = 0; at < rows * length; at++) tokens[at] = at * 7;
    tunemill_input input = {tokens, "int64", 2, shape};
    size_t bytes = rows * WIDTH * sizeof(float);
    tunemill_output outputs[] = {{malloc(bytes * length), bytes * length}, {malloc(bytes), bytes}};
    CHECK(!tunemill_run(model, &input, 1, outputs, 2));
    free(tokens), free(outputs[0].data);
    return outputs[1].data;
}

static void *call_at_random(void *number) {
    unsigned seed = (unsigned)(size_t)number;
    for (int call = 0; call < CALLS; call++) {
        int rows = 1 + rand_r(&seed) % MOST_ROWS, length = 2 + rand_r(&seed) % (LONGEST - 1);
        float *means = means_of(rows, length);
        CHECK(!memcmp(means, expected[rows][length], rows * WIDTH * sizeof *means));
        free(means);
        if (call % 10 == 0) usleep(1000); /* long enough for the workers to fall asleep */
    }
    return NULL;
}

static void call_from_threads(void) {
    pthread_t callers[CALLERS];
    for (size_t at = 0; at < CALLERS; at++)
        CHECK(!pthread_create(&callers[at], NULL, call_at_random, (void *)at));
    for (int at = 0; at < CALLERS; at++) pthread_join(callers[at], NULL);
}

static void call_in_a_child(void) {
    int status;
    fflush(stdout);
    if (!fork()) call_at_random(NULL), _exit(0);
    CHECK(wait(&status) > 0 && status == 0);
}

static void make_mistakes(void) {
    int64_t tokens[2] = {1, 2000}, shape[] = {1, 2}, too_long[] = {1, 17}, found[3];
    float states[2 * WIDTH], means[WIDTH];
    tunemill_output outputs[] = {{states, sizeof states}, {means, sizeof means}};
    tunemill_input input = {tokens, "int64", 2, shape};
    REFUSED(tunemill_run(model, &input, 1, outputs, 2));
    tokens[1] = 2;
    REFUSED(tunemill_run(model, &(tunemill_input){tokens, "int64", 2, too_long}, 1, outputs, 2));
    REFUSED(tunemill_run(model, &(tunemill_input){tokens, "int64", 1, shape}, 1, outputs, 2));
    REFUSED(tunemill_run(model, &(tunemill_input){tokens, "float32", 2, shape}, 1, outputs, 2));
    REFUSED(tunemill_run(model, &(tunemill_input){NULL, "int64", 2, shape}, 1, outputs, 2));
    REFUSED(tunemill_run(model, &input, 0, outputs, 2));
    REFUSED(tunemill_run(model, &input, 1, outputs, 1));
    REFUSED(tunemill_run(model, &input, 1, (tunemill_output[]){outputs[1], outputs[1]}, 2));
    REFUSED(tunemill_run(NULL, &input, 1, outputs, 2));
    REFUSED(tunemill_output_shape(model, &input, 1, 2, found));
    REFUSED(!tunemill_open("no such folder", 0));
    CHECK(!tunemill_run(model, &input, 1, outputs, 2));
}

int main(int argc, char **argv) {
    CHECK(argc > 2 && (model = tunemill_open(argv[1], 1)));
    for (int rows = 1; rows <= MOST_ROWS; rows++)
        for (int length = 2; length <= LONGEST; length++)
            expected[rows][length] = means_of(rows, length);
    make_mistakes();
    tunemill_close(model);
    for (int at = 2; at < argc; at++) {
        CHECK((model = tunemill_open(argv[1], atoi(argv[at]))));
        CHECK(tunemill_threads(model) == atoi(argv[at]));
        call_at_random(NULL);
        call_from_threads();
#ifndef __SANITIZE_THREAD__ /* it cannot follow threads that start after a fork */
        call_in_a_child();
#else
        (void)call_in_a_child;
#endif
        tunemill_close(model);
    }
    return 0;
}
