/* libcupti.so.13. FAKE_CUPTI_VERSION sets its version, and FAKE_CUPTI_ERROR makes enabling fail.
 * With FAKE_NO_CALLBACKS, enabling a callback is harm. */
#include "fake.h"

#include <errno.h>
#include <malloc.h>

#define SLOT_BYTES 256

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool kinds[CUPTI_ACTIVITY_KIND_COUNT];
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static uint8_t *buffer;
static size_t size, used;
static pid_t owner;
static CUpti_CallbackFunc callback;
static atomic_bool callbacks[CUPTI_DRIVER_TRACE_CBID_SIZE];
static atomic_int in_callback;

/* Unlike the real driver, the fake one lets a forked child launch, and the fork may have come during a flush. */
static void reset_lock(void) { pthread_mutex_init(&lock, NULL); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, reset_lock); }

/* What starting and finalizing do: they wait for the GPU, take every lock of malloc, and rewrite the graphs. */
static void rebuild(void) {
    long calls = fake_gpu.graph_calls;
    if (fake_gpu.kernel_waits_in) HARM("CUPTI deadlocked with a waiting kernel");
    if (fake_gpu.collectives_served < fake_gpu.collectives) HARM("CUPTI deadlocked with a collective");
    if (fake_gpu.in_graph_call) HARM("CUPTI rewrote a graph that was in use");
    if (in_callback) HARM("CUPTI was torn down under a callback");
    malloc_trim(0);
    usleep(3000);
    if (fake_gpu.graph_calls != calls) HARM("a graph call began while CUPTI rewrote the graphs");
}

static void deliver(void) {
    if (buffer) complete(NULL, 0, buffer, size, used);
    buffer = NULL;
}

static void on_record(const void *record, size_t length) {
    if (!kinds[((CUpti_Activity *)record)->kind]) return;
    pthread_mutex_lock(&lock);
    if (used + SLOT_BYTES > size) deliver();
    if (!buffer && kinds[((CUpti_Activity *)record)->kind]) {
        request(&buffer, &size, &(size_t){0});
        if (!buffer) HARM("CUPTI was given no buffer");
        used = 0;
    }
    if (buffer) memcpy(buffer + used, record, length), used += SLOT_BYTES;
    pthread_mutex_unlock(&lock);
}

static void on_call(CUpti_CallbackId id, CUpti_ApiCallbackSite site, unsigned correlation, void *parameters, uint64_t *kept) {
    if (!callbacks[id]) return;
    CUpti_CallbackData call = {site, .functionParams = parameters, .context = fake_context(true),
                               .correlationData = kept, .correlationId = correlation};
    cuptiGetCallbackName(CUPTI_CB_DOMAIN_DRIVER_API, id, &call.functionName);
    in_callback++;
    errno = 0;
    callback(NULL, CUPTI_CB_DOMAIN_DRIVER_API, id, &call);
    if (errno) HARM("a callback changed errno");
    in_callback--;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    if (!handle || !fake_gpu.subscribed) HARM("a callback was changed with no subscription");
    if (on && getenv("FAKE_NO_CALLBACKS")) HARM("a callback was enabled");
    if (fake_gpu.in_graph_call) HARM("a callback was changed during a graph call");
    if (domain != CUPTI_CB_DOMAIN_DRIVER_API || id >= CUPTI_DRIVER_TRACE_CBID_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
    return callbacks[id] = on, CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
    for (CUpti_CallbackId id = 0; id < CUPTI_DRIVER_TRACE_CBID_SIZE; id++) cuptiEnableCallback(on, handle, domain, id);
    return CUPTI_SUCCESS;
}

int fake_callbacks_enabled(void) {
    int count = 0;
    for (CUpti_CallbackId id = 0; id < CUPTI_DRIVER_TRACE_CBID_SIZE; id++) count += callbacks[id];
    return count;
}

static void set_kind(CUpti_ActivityKind kind, bool on) {
    if (kind != CUPTI_ACTIVITY_KIND_DEVICE && fake_gpu.in_graph_call) HARM("a graph changed as it was launched");
    kinds[kind] = on;
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) fake_gpu.disabled = !on;
    fake_gpu.whole_graphs = kinds[CUPTI_ACTIVITY_KIND_GRAPH_TRACE];
}

int fake_kinds_enabled(void) {
    int count = 0;
    for (int kind = 0; kind < CUPTI_ACTIVITY_KIND_COUNT; kind++) count += kinds[kind];
    return count;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc function, void *data) {
    if (atomic_exchange(&fake_gpu.subscribed, true)) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    if (fake_kinds_enabled()) HARM("a subscriber came after activity was enabled");
    if (!fake_gpu.attached) rebuild();
    *handle = (CUpti_SubscriberHandle)1;
    owner = getpid();
    callback = function;
    fake_gpu.on_record = on_record;
    fake_gpu.on_call = on_call;
    fake_gpu.attached = true;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    if (fake_callbacks_enabled()) HARM("callbacks were left for the next subscriber");
    fake_gpu.subscribed = false;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize(void) {
    if (fake_kinds_enabled()) HARM("finalized under a running profile");
    if (fake_gpu.graph_ran_disabled) HARM("a graph ran between the disabling and the finalizing");
    rebuild();
    fake_gpu.attached = fake_gpu.disabled = false;
    fake_gpu.finalized++;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    if (owner != getpid()) HARM("a flush in a forked child hangs");
    pthread_mutex_lock(&lock);
    deliver();
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    if (kind == CUPTI_ACTIVITY_KIND_SYNCHRONIZATION) HARM("this kind slows every call");
    if (kind == CUPTI_ACTIVITY_KIND_KERNEL) HARM("this kind serialises the GPU");
    if (kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE && fake_gpu.polls) HARM("whole graphs were asked for too late");
    if (getenv("FAKE_CUPTI_ERROR")) return atoi(getenv("FAKE_CUPTI_ERROR"));
    return set_kind(kind, true), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnableAndDump(CUpti_ActivityKind kind) {
    set_kind(kind, true);
    on_record(&(CUpti_Activity){kind}, sizeof(CUpti_Activity));
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *records, size_t valid, CUpti_Activity **record) {
    uint8_t *next = *record ? (uint8_t *)*record + SLOT_BYTES : records;
    if (next >= records + valid) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    return *record = (CUpti_Activity *)next, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc a, CUpti_BuffersCallbackCompleteFunc b) {
    pthread_mutex_lock(&lock);
    request = a;
    complete = b;
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    if (id >= CUPTI_DRIVER_TRACE_CBID_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
#define NAME(call) id == CUPTI_DRIVER_TRACE_CBID_##call ? #call :
    return *name = FAKE_CALLS(NAME) "cuOther", CUPTI_SUCCESS;
}

CUptiResult cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t per_thread, uint32_t *id) {
    if (stream || !context) HARM("a stream was looked up that had been destroyed, or with no context");
    return *id = 7, CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t *version) { return *version = atoi(getenv("FAKE_CUPTI_VERSION") ?: "130001"), 0; }
CUptiResult cuptiGetTimestamp(uint64_t *time) { return *time = fake_now(), 0; }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return set_kind(kind, false), 0; }
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) { return *count = 0; }
CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) { return 0; }
int InitializeInjectionNvtx2(void *table) { return 1; }
