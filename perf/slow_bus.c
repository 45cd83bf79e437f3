/* Makes each large copy between host and device SLOW_BUS times. slow_bus.py builds and preloads it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, INFERRED = 4 }; /* of cudaMemcpyKind */
enum { DEVICE_MEMORY = 2 };                                    /* of cudaMemoryType */
enum { LARGE = 64 << 10 };

int slow_bus_times = 1; /* slow_bus.py changes it to measure the real link */

__attribute__((constructor)) static void read_times(void) {
    const char *times = getenv("SLOW_BUS");
    if (times) slow_bus_times = atoi(times);
}

/* RTLD_NEXT would miss a runtime that Python has loaded privately. */
static void *from_runtime(const char *name) {
    void *runtime = dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD);
    if (!runtime) runtime = dlopen("libcudart.so.12", RTLD_LAZY | RTLD_NOLOAD);
    void *function = runtime ? dlsym(runtime, name) : NULL;
    if (!function) {
        fprintf(stderr, "slow_bus: %s was not found; the program must use libcudart.so.12 or .13\n", name);
        abort();
    }
    return function;
}

static int is_on_device(const void *pointer) {
    static int (*describe)(void *, const void *);
    if (!describe) describe = from_runtime("cudaPointerGetAttributes");
    struct {
        int type;
        void *rest[31]; /* more than any version's cudaPointerAttributes has */
    } attributes;
    return !describe(&attributes, pointer) && attributes.type == DEVICE_MEMORY;
}

static int times_for(const void *target, const void *source, size_t bytes, int kind) {
    if (bytes < LARGE) return 1;
    if (kind == INFERRED) return is_on_device(target) != is_on_device(source) ? slow_bus_times : 1;
    return kind == HOST_TO_DEVICE || kind == DEVICE_TO_HOST ? slow_bus_times : 1;
}

int cudaMemcpyAsync(void *target, const void *source, size_t bytes, int kind, void *stream) {
    static int (*copy)(void *, const void *, size_t, int, void *);
    if (!copy) copy = from_runtime("cudaMemcpyAsync");
    int status, times = times_for(target, source, bytes, kind);
    do status = copy(target, source, bytes, kind, stream);
    while (!status && --times > 0);
    return status;
}

int cudaMemcpy(void *target, const void *source, size_t bytes, int kind) {
    static int (*copy)(void *, const void *, size_t, int);
    if (!copy) copy = from_runtime("cudaMemcpy");
    int status, times = times_for(target, source, bytes, kind);
    do status = copy(target, source, bytes, kind);
    while (!status && --times > 0);
    return status;
}
