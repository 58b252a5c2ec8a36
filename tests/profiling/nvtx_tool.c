/* An NVTX tool, loaded as Nsight Systems is: through NVTX_INJECTION64_PATH.
 *
 * Each call becomes one line of the file that NVTX_TOOL_OUTPUT names:
 *
 *     string NUMBER TEXT           a domain or a message was registered
 *     push THREAD DOMAIN MESSAGE   the last two are such numbers; domain 0 is the default one
 *     mark THREAD DOMAIN MESSAGE
 *     pop THREAD DOMAIN
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* The parts of NVTX 3's binary interface that the `nvtx` package uses. */
enum { CALLBACK_EXPORTS = 1, DOMAIN_MODULE = 5 };
enum { MARK = 1, PUSH = 4, POP = 5, REGISTER_STRING = 10, CREATE_DOMAIN = 12 };

typedef void (*callback)(void);
typedef uintptr_t handle;

struct exports {
    size_t size;
    int (*slots_of_module)(int module, callback ***slots, unsigned *count);
};

struct event {
    unsigned char version_category_colour_and_payload[32];
    int32_t message_kind;
    handle message;
};

static FILE *output;
static atomic_uintptr_t last_handle;

static handle on_create_domain(const char *text) {
    handle number = ++last_handle;
    fprintf(output, "string %zu %s\n", number, text);
    return number;
}

static handle on_register_string(handle domain, const char *text) {
    (void)domain;
    return on_create_domain(text);
}

static int on_push(handle domain, const struct event *event) {
    fprintf(output, "push %zu %zu %zu\n", (handle)pthread_self(), domain, event->message);
    return 0;
}

static void on_mark(handle domain, const struct event *event) {
    fprintf(output, "mark %zu %zu %zu\n", (handle)pthread_self(), domain, event->message);
}

static int on_pop(handle domain) {
    fprintf(output, "pop %zu %zu\n", (handle)pthread_self(), domain);
    return 0;
}

/* Each copy of NVTX in the process calls this once. It returns whether the tool is attached. */
int InitializeInjectionNvtx2(const void *(*exports_numbered)(uint32_t)) {
    const struct exports *exports = exports_numbered(CALLBACK_EXPORTS);
    callback **slots;
    unsigned count;
    if (output == NULL)
        output = fopen(getenv("NVTX_TOOL_OUTPUT"), "w");
    if (output == NULL || !exports->slots_of_module(DOMAIN_MODULE, &slots, &count))
        return 0;
    *slots[MARK] = (callback)on_mark;
    *slots[PUSH] = (callback)on_push;
    *slots[POP] = (callback)on_pop;
    *slots[REGISTER_STRING] = (callback)on_register_string;
    *slots[CREATE_DOMAIN] = (callback)on_create_domain;
    return 1;
}

/* NVTX reports a domain as enabled only to a tool that answers this too. */
int InitializeInjectionNvtxExtension(void *extension) {
    (void)extension;
    return 1;
}
