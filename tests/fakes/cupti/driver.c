/* libcuda.so.1: one GPU, most of whose work takes no time, and one thread that sleeps in poll. */
#include "fake.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#define MEMORY_BYTES (4 << 20)

/* As in the real driver, the count of open captures lies in something that the context points to. */
static struct CUctx_st {
    long padding[11];
    struct {
        atomic_int references, padding[50], captures;
    } *streams;
    char *memory;
} contexts[2];

struct CUevent_st {
    CUcontext context;
    uint64_t time;
    long collectives;
};

static __thread CUcontext current;
static __thread CUstreamCaptureMode mode;
static atomic_int captures;

struct fake_gpu fake_gpu = {.free_mib = 80000};
static atomic_bool initialised;
static atomic_uint correlation;

/* Sleeps in poll with `values` in the vector registers and the red zone, and writes back what it then finds. */
long poll_with_ymm(unsigned char *values), poll_with_zmm(unsigned char *values);
#define POLL_WITH(name, move, reg, size, numbers) \
    __asm__(".text\n" #name ": .cfi_startproc; mov %rdi, %r8\n" \
            ".irp n," numbers "\n" move " \\n*" size "(%r8), %" reg "\\n\n.endr\n" \
            "mov %r8, -8(%rsp); mov %r8, -128(%rsp); xor %edi, %edi; xor %esi, %esi; mov $5, %edx\n" \
            "mov $7, %eax; syscall\n" \
            ".irp n," numbers "\n" move " %" reg "\\n, \\n*" size "(%r8)\n.endr\n" \
            "cmp %r8, -8(%rsp); jne 1f; cmp %r8, -128(%rsp); jne 1f; ret\n1: mov $1, %eax; ret; .cfi_endproc\n")
#define SIXTEEN "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"
POLL_WITH(poll_with_ymm, "vmovdqu", "ymm", "32", SIXTEEN);
POLL_WITH(poll_with_zmm, "vmovdqu64", "zmm", "64", SIXTEEN ",16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31");

static void *sleep_and_check(void *unused) {
    static char alternate[1 << 16];
    unsigned char wanted[2048], found[2048];
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR2);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    stack_t stack = {alternate, 0, sizeof alternate};
    sigaltstack(&stack, NULL);
    unsigned rounding = __builtin_ia32_stmxcsr() | 0x6000;
    __builtin_ia32_ldmxcsr(rounding);
    prctl(PR_SET_NAME, "cuda00001400006");
    for (;; fake_gpu.polls++) {
        for (size_t i = 0; i < sizeof wanted; i++) found[i] = wanted[i] = (i * 7 + fake_gpu.polls) | 1;
        while (getenv("FAKE_DRIVER_SPINS")) fake_gpu.polls++;
        long result = (__builtin_cpu_supports("avx512f") ? poll_with_zmm : poll_with_ymm)(found);
        if (result && result != -EINTR) HARM("poll's result or the red zone changed");
        if (memcmp(wanted, found, sizeof wanted)) HARM("a vector register changed");
        if (__builtin_ia32_stmxcsr() != rounding) HARM("the rounding mode changed");
        pthread_sigmask(SIG_SETMASK, NULL, &mask);
        if (!sigismember(&mask, SIGUSR2) || sigismember(&mask, SIGUSR1)) HARM("the signal mask changed");
        sigaltstack(NULL, &stack);
        if (stack.ss_sp != alternate) HARM("the alternate stack changed");
    }
}

CUcontext fake_context(bool primary) {
    CUcontext context = &contexts[!primary];
    if (context->streams) return context;
    context->streams = calloc(1, sizeof *context->streams);
    context->streams->references = 3;
    context->memory = mmap(NULL, MEMORY_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return context;
}

void fake_inject(void) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    if (path) ((int (*)(void))dlsym(dlopen(path, RTLD_NOW), "InitializeInjection"))();
}

CUresult cuInit(unsigned flags) {
    fake_inject();
    fake_context(true);
    pthread_t thread;
    pthread_create(&thread, NULL, sleep_and_check, NULL);
    while (!fake_gpu.polls) usleep(200);
    initialised = true;
    return CUDA_SUCCESS;
}

#define RECORD(type, ...) \
    if (fake_gpu.on_record) fake_gpu.on_record(&(type){__VA_ARGS__}, sizeof(type))
#define TIMES(ns) .start = start, .end = start + ns, .correlationId = id
#define CALL(name, work) \
    do { \
        unsigned id = ++correlation; \
        uint64_t kept = 0; \
        CUstream stream = NULL; \
        if (fake_gpu.on_call) fake_gpu.on_call(CUPTI_DRIVER_TRACE_CBID_##name, CUPTI_API_ENTER, id, &stream, &kept); \
        uint64_t start = fake_now(); \
        work; \
        if (fake_gpu.on_call) fake_gpu.on_call(CUPTI_DRIVER_TRACE_CBID_##name, CUPTI_API_EXIT, id, &stream, &kept); \
        RECORD(CUpti_ActivityAPI, CUPTI_ACTIVITY_KIND_DRIVER, CUPTI_DRIVER_TRACE_CBID_##name, TIMES(100), \
               .threadId = gettid()); \
    } while (0)

static void run_kernel(const char *name, uint64_t start, unsigned id, unsigned graph) {
    RECORD(CUpti_ActivityKernel9, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, TIMES(2000), .name = name, .streamId = 7,
           .gridX = 4, .gridY = 3, .gridZ = 2, .blockX = 128, .blockY = 1, .blockZ = 1, .registersPerThread = 32,
           .staticSharedMemory = 1000, .dynamicSharedMemory = 24, .graphId = graph);
}

/* Spins, as the real calls do, so that a thread which loops over them is almost never outside the driver. */
static void work_on_graph(void) {
    fake_gpu.in_graph_call++, fake_gpu.graph_calls++;
    for (uint64_t until = fake_now() + 300000; fake_now() < until;) continue;
    fake_gpu.in_graph_call--;
}

static void run_graph(uint64_t start, unsigned id) {
    work_on_graph();
    if (fake_gpu.disabled) fake_gpu.graph_ran_disabled = true;
    RECORD(CUpti_ActivityGraphTrace2, CUPTI_ACTIVITY_KIND_GRAPH_TRACE, TIMES(6000), .graphId = 5, .streamId = 7);
    for (int i = 0; i < 3 && !fake_gpu.whole_graphs; i++) run_kernel("node", start + 2000 * i, id, 5);
}

void fake_launch(const char *name) { CALL(cuLaunchKernel, run_kernel(name, start, id, 0)); }

void fake_launch_per_thread(const char *name) { CALL(cuLaunchKernel_ptsz, run_kernel(name, start, id, 0)); }
void fake_launch_extended(const char *name) { CALL(cuLaunchKernelEx, run_kernel(name, start, id, 0)); }
void fake_launch_cooperative(const char *name) { CALL(cuLaunchCooperativeKernel, run_kernel(name, start, id, 0)); }
void fake_launch_loading(const char *name) {
    CALL(cuLaunchKernel, (usleep(50000), start = fake_now(), run_kernel(name, start, id, 0)));
}
void fake_launch_captured(void) { CALL(cuLaunchKernel, ); }

/* Its record comes only after this many further calls, the last of which is a launch. */
void fake_launch_overtaken(const char *name, unsigned calls) {
    CALL(cuLaunchKernel, (correlation += calls - 1, fake_launch_captured(), run_kernel(name, start, id, 0)));
}

static void *launch_once(void *name) { return fake_launch(name), NULL; }

void fake_launch_on_new_thread(const char *name) {
    pthread_t thread;
    pthread_create(&thread, NULL, launch_once, (void *)name);
    pthread_join(thread, NULL);
}

/* For the length of the launch, the word at `place` is `value`. */
void fake_launch_corrupted(const char *name, uintptr_t *place, uintptr_t value) {
    uintptr_t sound = *place;
    *place = value;
    fake_launch(name);
    *place = sound;
}

/* Blocks while the queue is full. */
void fake_launch_long(int milliseconds, int most_queued_milliseconds) {
    while (fake_gpu.busy_until > fake_now() + most_queued_milliseconds * 1000000ULL) usleep(200);
    fake_gpu.busy_until = MAX(fake_gpu.busy_until, fake_now()) + milliseconds * 1000000ULL;
    fake_launch("long");
}

void fake_launch_graph(void) { CALL(cuGraphLaunch, run_graph(start, id)); }

void fake_instantiate(void) { CALL(cuGraphInstantiateWithFlags, work_on_graph()); }

/* Waits for the one before, so that one is always under way. */
void fake_collective(void) {
    while (fake_gpu.collectives_served < fake_gpu.collectives) usleep(100);
    fake_gpu.collectives++;
    fake_launch("ncclKernel");
}

void fake_wait_for(atomic_bool *flag) {
    while (!*flag) usleep(1000);
    fake_launch("late");
}

void fake_copy(size_t bytes) {
    CALL(cuMemcpyHtoDAsync_v2,
         RECORD(CUpti_ActivityMemcpy5, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD,
                CUPTI_ACTIVITY_MEMORY_KIND_PINNED, CUPTI_ACTIVITY_MEMORY_KIND_DEVICE, CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC,
                bytes, TIMES(3000), .streamId = 7));
}

void fake_copy_back(size_t bytes) {
    CALL(cuMemcpyDtoH_v2,
         RECORD(CUpti_ActivityMemcpy5, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_MEMCPY_KIND_DTOH,
                CUPTI_ACTIVITY_MEMORY_KIND_DEVICE, CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE, 0, bytes, TIMES(3000),
                .streamId = 7));
}

void fake_memset(size_t bytes) {
    CALL(cuMemsetD8_v2,
         RECORD(CUpti_ActivityMemset4, CUPTI_ACTIVITY_KIND_MEMSET, .bytes = bytes, TIMES(1000), .streamId = 7,
                .memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE));
}

/* With FAKE_HIDDEN_CAPTURES, the context does not count them. */
static CUresult count_capture(CUcontext context, int change) {
    captures += change;
    if (!getenv("FAKE_HIDDEN_CAPTURES")) context->streams->captures += change, context->streams->references += change;
    return CUDA_SUCCESS;
}

void fake_capture(bool begin) { count_capture(fake_context(true), begin ? 1 : -1); }

void fake_marker(const char *name, unsigned id, unsigned flags) {
    RECORD(CUpti_ActivityMarker2, CUPTI_ACTIVITY_KIND_MARKER, flags, fake_now(), id, .name = name,
           .objectId.pt.threadId = gettid());
}

CUresult cuCtxSynchronize(void) {
    if (captures) HARM("a capture made cuCtxSynchronize fail");
    CALL(cuCtxSynchronize, while (fake_now() < fake_gpu.busy_until) continue);
    return CUDA_SUCCESS;
}

/* Another thread destroys the stream meanwhile. */
void fake_wait_for_stream(void) { CALL(cuStreamSynchronize, stream = (CUstream)0xdead); }
void fake_wait_for_event(void) { CALL(cuEventSynchronize, ); }
void fake_make_stream_wait(void) { CALL(cuStreamWaitEvent, ); }

void fake_poll(void) {
    CALL(cuEventQuery, );
    CALL(cuStreamQuery, );
}

/* Another thread launches meanwhile, this many calls later. */
void fake_wait_overtaken(unsigned calls) { CALL(cuStreamSynchronize, correlation += calls - 1; fake_launch_captured()); }

void fake_wait_often(int times) {
    while (times--) fake_wait_for_event();
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    if (captures) HARM("an event on the whole context spoiled a capture");
    *event = (struct CUevent_st){context, fake_gpu.busy_until, fake_gpu.collectives};
    fake_gpu.markers++;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    if (captures && mode != CU_STREAM_CAPTURE_MODE_RELAXED) HARM("a query spoiled another thread's capture");
    bool waits = fake_gpu.kernel_waits_in == event->context || fake_gpu.collectives_served < event->collectives;
    return waits || fake_now() < event->time ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *owner, CUpointer_attribute attribute, CUdeviceptr address) {
    for (CUcontext context = contexts; context < contexts + 2; context++)
        if (context->memory && address - (CUdeviceptr)context->memory < MEMORY_BYTES) return *(CUcontext *)owner = context, 0;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    static const int h100[CU_DEVICE_ATTRIBUTE_MAX] = {
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 9,
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 132,
        [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
        [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
        [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = 32,
        [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 65536,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 233472,
        [CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK] = 1024,
    };
    return *value = h100[attribute], CUDA_SUCCESS;
}

/* FAKE_GPU_UUID is 32 hexadecimal digits. */
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    const char *digits = getenv("FAKE_GPU_UUID") ?: "00112233445566778899aabbccddeeff";
    for (int i = 0; i < 16; i++) sscanf(digits + 2 * i, "%2hhx", (unsigned char *)uuid->bytes + i);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) { return *count = 1, initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return snprintf(name, size, "Fake H100"), 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { return *active = 1, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = fake_context(true), 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, 0; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { return *id = 1 + context - contexts, 0; }
CUresult cuEventCreate(CUevent *event, unsigned flags) { return *event = malloc(sizeof **event), **event = (struct CUevent_st){current}, 0; }
CUresult cuEventDestroy(CUevent event) { return free(event), 0; }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return *stream = (CUstream)current, 0; }
CUresult cuStreamDestroy(CUstream stream) { return 0; }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) { return count_capture((CUcontext)stream, 1); }
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { return count_capture((CUcontext)stream, -1); }
CUresult cuMemGetInfo(size_t *free, size_t *total) { return *free = (size_t)fake_gpu.free_mib << 20, 0; }
CUresult cuGraphDestroy(CUgraph graph) { return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *wanted) { return mode = *wanted, 0; }
