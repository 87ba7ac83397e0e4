// Stands in for the Vulkan loader at $REAL_VULKAN, and makes the calls that `fail` names return an error.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef void *(*Find)(void *, const char *);
// Each of these calls has at most six arguments, which fit registers.
typedef int (*Call)(void *, void *, void *, void *, void *, void *);

static char failing[256];
static int status;
static Find find_in_device;

void fail(const char *names, int with) {
    strncpy(failing, names, sizeof failing - 1);
    status = with;
}

#define CALLS(each) \
    each(vkQueueSubmit) each(vkWaitSemaphores) each(vkGetSemaphoreCounterValue) \
    each(vkCreateComputePipelines) each(vkAllocateMemory) each(vkGetMemoryHostPointerPropertiesEXT)

#define DEFINE(name) \
    static Call real_##name; \
    static int faulty_##name(void *a, void *b, void *c, void *d, void *e, void *f) { \
        return strstr(failing, #name) ? status : real_##name(a, b, c, d, e, f); \
    }
CALLS(DEFINE)

static void *wrap(void *device, const char *wanted) {
    void *real = find_in_device(device, wanted);
#define WRAP(name) \
    if (!strcmp(wanted, #name)) return real_##name = real, faulty_##name;
    CALLS(WRAP)
    return real;
}

void *vkGetInstanceProcAddr(void *instance, const char *wanted) {
    Find find = dlsym(dlopen(getenv("REAL_VULKAN"), RTLD_NOW | RTLD_DEEPBIND), "vkGetInstanceProcAddr");
    void *real = find(instance, wanted);
    return strcmp(wanted, "vkGetDeviceProcAddr") ? real : (find_in_device = real, wrap);
}
