/* A fake CUDA driver and a fake CUPTI. They end the process, loudly, wherever the real ones are known to
 * crash, hang or spoil the program's work. */
#pragma once
#define _GNU_SOURCE
#include <cupti.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define HARM(why) (fprintf(stderr, "HARMED: %s\n", why), _exit(99))

/* The driver tells CUPTI what happens through these. */
extern struct fake_gpu {
    void (*_Atomic on_record)(const void *, size_t);
    void (*_Atomic on_call)(CUpti_CallbackId, CUpti_ApiCallbackSite, unsigned correlation, void *parameters, uint64_t *kept);
    atomic_bool subscribed, attached, whole_graphs, disabled, graph_ran_disabled;
    _Atomic(CUcontext) kernel_waits_in;
    atomic_int finalized, polls, in_graph_call, markers, free_mib;
    atomic_long graph_calls;
    /* A collective ends only when a thread of the program has served it, as with NCCL's proxy. */
    atomic_long collectives, collectives_served;
    _Atomic uint64_t busy_until;
} fake_gpu;

/* The calls that the fake CUPTI has a name for. */
#define FAKE_CALLS(X) \
    X(cuLaunchKernel) X(cuLaunchKernel_ptsz) X(cuLaunchKernelEx) X(cuLaunchCooperativeKernel) X(cuLaunchHostFunc) \
    X(cuGraphLaunch) X(cuGraphInstantiateWithFlags) X(cuMemcpyHtoDAsync_v2) X(cuMemcpyDtoH_v2) X(cuMemsetD8_v2) \
    X(cuCtxSynchronize) X(cuStreamSynchronize) X(cuEventSynchronize) X(cuEventQuery) X(cuStreamQuery) \
    X(cuStreamWaitEvent)

void fake_inject(void);
CUcontext fake_context(bool primary);
void fake_launch(const char *name);
void fake_wait_for_stream(void), fake_wait_for_event(void), fake_poll(void);
void fake_launch_long(int milliseconds, int most_queued_milliseconds);
void fake_launch_graph(void);
void fake_instantiate(void);
void fake_collective(void);
void fake_wait_for(atomic_bool *flag);
void fake_copy(size_t bytes);
void fake_memset(size_t bytes);
void fake_capture(bool begin);
void fake_marker(const char *name, unsigned id, unsigned flags);

static inline uint64_t fake_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000ULL + time.tv_nsec;
}
