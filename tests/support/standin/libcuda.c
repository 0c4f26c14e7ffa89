/* A libcuda.so.1 for Python processes, which forwards every call to entry_points.py.
 *
 * The bindings find all functions through cuGetProcAddress_v2. Every parameter that matters here is
 * an integer or a pointer, so one signature of eleven words (cuLaunchKernel's) serves them all.
 */
#include <string.h>
#include <stdint.h>
#include <string.h>

typedef uint64_t word;
enum { SUCCESS = 0, DEINITIALIZED = 4, NOT_FOUND = 500 };

/* From the interpreter that loads this library. */
int Py_IsInitialized(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
int PyRun_SimpleString(const char *code);

/* Python sets these. */
int (*find)(const char *name);
int (*handle)(int number, const word *arguments);

/* When set, this is every thread's context and launches do nothing: for timing the host alone. */
word idle_context;
enum { GET_CONTEXT, GET_POINTER_ATTRIBUTE, LAUNCH }; /* The first three entry points. */

static int forward(int number, const word *arguments) {
    if (idle_context && number <= LAUNCH) {
        if (number == GET_CONTEXT) *(word *)arguments[0] = idle_context;
        if (number == GET_POINTER_ATTRIBUTE) *(int *)arguments[0] = 0;
        return SUCCESS;
    }
    /* C++ destructors still call when the interpreter has gone. */
    return Py_IsInitialized() ? handle(number, arguments) : DEINITIALIZED;
}

#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define ALL_IN_OCTAL(X) \
    EIGHT(X, 00) EIGHT(X, 01) EIGHT(X, 02) EIGHT(X, 03) \
    EIGHT(X, 04) EIGHT(X, 05) EIGHT(X, 06) EIGHT(X, 07)
#define DEFINE(n) \
    static int entry_##n(word a, word b, word c, word d, word e, word f, word g, word h, word i, \
                         word j, word k) { \
        return forward(n, (word[]){a, b, c, d, e, f, g, h, i, j, k}); \
    }
#define LIST(n) entry_##n,

ALL_IN_OCTAL(DEFINE)
static void *const entries[] = {ALL_IN_OCTAL(LIST)};
const int entry_count = sizeof entries / sizeof *entries;

int cuGetProcAddress_v2(const char *name, void **function, int version, word flags, int *status) {
    if (!find) {
        int state = PyGILState_Ensure();
        PyRun_SimpleString("__import__('support.standin.entry_points')");
        PyGILState_Release(state);
        if (!find) return NOT_FOUND;
    }
    *function = strcmp(name, "cuGetProcAddress") ? entries[find(name)] : cuGetProcAddress_v2;
    if (status) *status = SUCCESS;
    return SUCCESS;
}
