// A CUDA program that checks its own results. It obeys commands, from its arguments and then from its
// input, and answers each line with its state.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <cuda.h>
#include <sched.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#define CHECK(call) \
    if (cudaError_t error = (call)) fprintf(stderr, "line %d: %s\n", __LINE__, cudaGetErrorName(error)), wrong++
#define ON(command) else if (!strcmp(word, command))

constexpr int BURST = 200;
std::atomic<long> steps, wrong, longest_ms, threads;

__global__ void increment(int *counter) { ++*counter; }
__global__ void raise_flag(volatile int *flag) { *flag = 1; }
__device__ long long nanoseconds() {
    long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
// Gives up after 25 seconds, so that a deadlock fails the test and frees the GPU. It may move data meanwhile.
__global__ void await_flag(volatile int *flag, int *seen, volatile int *data, unsigned words) {
    unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
    for (long long start = nanoseconds(); !*flag && nanoseconds() - start < 25000000000; at += gridDim.x * blockDim.x)
        if (words) data[at % words] = at;
    *seen = *flag;
}
__global__ void take_time(int milliseconds) {
    for (long long start = nanoseconds(); nanoseconds() - start < milliseconds * 1000000LL;) continue;
}

struct Counter {
    cudaStream_t stream;
    int *value;
    Counter() {
        CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        CHECK(cudaMalloc(&value, sizeof *value));
    }
    void clear() { CHECK(cudaMemsetAsync(value, 0, sizeof *value, stream)); }
    void add(int count) {
        while (count--) increment<<<1, 1, 0, stream>>>(value);
        CHECK(cudaGetLastError());
    }
    void expect(int wanted) {
        int found = -1;
        CHECK(cudaMemcpyAsync(&found, value, sizeof found, cudaMemcpyDeviceToHost, stream));
        CHECK(cudaStreamSynchronize(stream));
        wrong += found != wanted;
    }
    void begin_capture() {
        CHECK(cudaStreamBeginCapture(stream, threads ? cudaStreamCaptureModeThreadLocal : cudaStreamCaptureModeGlobal));
        clear();
    }
    cudaGraphExec_t end_capture(int instantiations = 1) {
        cudaGraph_t graph = nullptr;
        cudaGraphExec_t executable = nullptr;
        CHECK(cudaStreamEndCapture(stream, &graph));
        while (instantiations--) {
            if (executable) CHECK(cudaGraphExecDestroy(executable));
            CHECK(cudaGraphInstantiate(&executable, graph));
        }
        cudaGraphDestroy(graph);
        return executable;
    }
    void replay(cudaGraphExec_t graph, int wanted) {
        CHECK(cudaGraphLaunch(graph, stream));
        expect(wanted);
    }
};

template <typename Step> void for_ever(Step step) {
    threads++;
    CUcontext context;
    cuCtxGetCurrent(&context);
    std::thread([step, context] {
        using namespace std::chrono;
        cuCtxSetCurrent(context);
        for (Counter counter;; steps++) {
            auto start = steady_clock::now();
            step(counter);
            longest_ms = std::max<long>(longest_ms, duration_cast<milliseconds>(steady_clock::now() - start).count());
        }
    }).detach();
}

cudaGraphExec_t captured_burst(Counter &counter, int kernels = BURST, int instantiations = 1) {
    counter.begin_capture();
    counter.add(kernels);
    return counter.end_capture(instantiations);
}

void build(Counter &counter, int kernels, int instantiations) {
    cudaGraphExec_t graph = captured_burst(counter, kernels, instantiations);
    counter.replay(graph, kernels);
    CHECK(cudaGraphExecDestroy(graph));
}

// Every child should end as the first one did. The alarm ends one that waits on a lock which was held at the fork.
// A child queues no work, because the driver might put it into the parent's queues.
void fork_and_synchronize(cudaStream_t idle) {
    pid_t child = fork();
    if (!child) {
        alarm(2);
        int of_runtime = cudaStreamSynchronize(idle), of_driver = cuStreamSynchronize(idle);
        _exit(of_runtime | of_driver << 4);
    }
    int status = -1;
    waitpid(child, &status, 0);
    static int first = (fprintf(stderr, "the first child ended with status %#x\n", status), status);
    if (!WIFEXITED(status) || status != first) fprintf(stderr, "a child ended with status %#x\n", status), wrong++;
}

// A stream of a green context, which is a share of the primary one.
cudaStream_t green_stream() {
    CUdevResource resource;
    CUdevResourceDesc description;
    CUgreenCtx context;
    CUstream stream = nullptr;
    wrong += cuDeviceGetDevResource(0, &resource, CU_DEV_RESOURCE_TYPE_SM) ||
             cuDevResourceGenerateDesc(&description, &resource, 1) ||
             cuGreenCtxCreate(&context, description, 0, CU_GREEN_CTX_DEFAULT_STREAM) ||
             cuGreenCtxStreamCreate(&stream, context, CU_STREAM_NON_BLOCKING, 0);
    return stream;
}

// Threads that contend for the driver's lock run at a speed that depends on which cores they share.
void take_a_core() {
    static std::atomic<int> taken;
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    int core = -1;
    for (int skip = taken++ % CPU_COUNT(&cores); !CPU_ISSET(++core, &cores) || skip--;) continue;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
}

double steps_per_second;

void measure_speed(double seconds) {
    using namespace std::chrono;
    auto start = steady_clock::now();
    long before = steps;
    std::this_thread::sleep_for(duration<double>(seconds));
    steps_per_second = (steps - before) / duration<double>(steady_clock::now() - start).count();
}

void obey(const char *line) {
    static Counter first, second, flag, many[48];
    static char host[1 << 20];
    static int *device;
    constexpr unsigned WORDS = 32 << 20; // more than the L2 cache holds
    char word[32] = "";
    int number = 0;
    sscanf(line, "%31s %d", word, &number);
    if (!device) {
        // A kernel's first launch loads it, which waits for running kernels.
        CHECK(cudaMalloc(&device, WORDS * sizeof *device));
        raise_flag<<<1, 1>>>(flag.value);
        await_flag<<<1, 1>>>(flag.value, first.value, device, 0);
        take_time<<<1, 1>>>(0);
        increment<<<1, 1>>>(first.value);
        CHECK(cudaDeviceSynchronize());
    }
    if (!strcmp(word, "launch")) first.clear(), first.add(number), first.expect(number);
    // Streams share the GPU's queues, so one of these could come to stand behind the agent's marker.
    ON("launch-everywhere") for (Counter &each : many) each.clear(), each.add(1), each.expect(1);
    ON("copy") { CHECK(cudaMemcpy(device, host, number, cudaMemcpyHostToDevice)); }
    ON("sync") { CHECK(cudaDeviceSynchronize()); }
    ON("work") while (number--) for_ever([](Counter &c) { c.clear(), c.add(BURST), c.expect(BURST); });
    ON("replay") while (number--) for_ever([](Counter &c) {
        thread_local cudaGraphExec_t graph = captured_burst(c);
        c.replay(graph, BURST);
    });
    ON("replay-tiny") while (number--) for_ever([](Counter &c) {
        thread_local cudaGraphExec_t graph = (take_a_core(), captured_burst(c, 1));
        for (int i = 0; i < BURST; i++) CHECK(cudaGraphLaunch(graph, c.stream));
        c.expect(1);
    });
    ON("recapture") for_ever([](Counter &c) { build(c, BURST, 1); });
    ON("build") while (number--) for_ever([](Counter &c) { build(c, BURST, 6); });
    ON("build-large") while (number--) for_ever([](Counter &c) { build(c, 10 * BURST, 6); });
    // It never waits for the GPU, so about a thousand launches are always queued.
    ON("run-ahead") for_ever([](Counter &c) { take_time<<<1, 1, 0, c.stream>>>(1); });
    ON("fork") for_ever([](Counter &c) { c.clear(), c.add(BURST), c.expect(BURST), fork_and_synchronize(c.stream); });
    ON("speed") measure_speed(atof(line + strlen(word)));
    ON("forget") longest_ms = 0;
    ON("green") first.stream = green_stream();
    ON("jumble") {
        // Threads that wake at odd moments, and one that polls as NCCL's watchdog does.
        obey("work 1");
        for (int i = 0; i < 3; i++) for_ever([](Counter &c) {
            thread_local cudaGraphExec_t graph = captured_burst(c);
            std::this_thread::sleep_for(std::chrono::microseconds(rand() % 40000));
            c.replay(graph, BURST);
        });
        for_ever([](Counter &c) {
            cudaEvent_t event;
            CHECK(cudaEventCreate(&event));
            CHECK(cudaEventRecord(event, c.stream));
            while (cudaEventQuery(event) == cudaErrorNotReady) continue;
            CHECK(cudaEventDestroy(event));
            std::this_thread::sleep_for(std::chrono::microseconds(200));
        });
    }
    ON("begin-capture") first.begin_capture();
    ON("add") first.add(number);
    ON("end-capture") first.replay(first.end_capture(), number);
    ON("await") {
        flag.clear(), flag.expect(0);
        await_flag<<<number ? 32 : 1, number ? 256 : 1, 0, second.stream>>>(flag.value, second.value, device, number ? WORDS : 0);
    }
    ON("raise") raise_flag<<<1, 1, 0, flag.stream>>>(flag.value), second.expect(1);
}

int main(int count, char **commands) {
    char line[64] = "";
    CUcontext context;
    if (getenv("OWN_CONTEXT") && (cuInit(0) || cuCtxCreate(&context, nullptr, 0, 0))) return 1;
    for (int i = 1; i < count; i++) obey(commands[i]);
    do {
        obey(line);
        printf("{\"steps\": %ld, \"wrong\": %ld, \"longest_seconds\": %g, \"steps_per_second\": %g}\n", +steps,
               +wrong, longest_ms / 1e3, steps_per_second);
        fflush(stdout);
    } while (fgets(line, sizeof line, stdin));
    if (threads) _Exit(0);
}
