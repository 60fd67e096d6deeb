/* What the accuracy gate said, by the rule of bundle/verdict.py. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

/* A quote inside a JSON string is escaped, so this text can only be the key. */
#define STATUS "\"status\": \""

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

const char *accuracy_warning(const char *bundle) {
    char *text = read_text(bundle, "checks.json");
    if (!text) return NULL;
    bool passed = false, failed = false;
    for (const char *at = text; (at = strstr(at, STATUS)); at++) {
        if (starts_with(at, STATUS "pass\""))
            passed = true;
        else
            failed |= !starts_with(at, STATUS "skipped\"");
    }
    free(text);
    if (failed) return "the bundle did not pass the accuracy gate; its checks.json says why";
    return passed ? NULL
                  : "the bundle was never checked against PyTorch, so its answers may be wrong; "
                    "run its benchmark on a machine that can run it";
}
