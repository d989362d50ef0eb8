/* Threads that repeat one step until they are told to rest. */
#include "target.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <errno.h>

#define MAX_WORKERS 64

static struct worker {
    void (*step)(void);
    pthread_t thread;
    atomic_long steps;
} workers[MAX_WORKERS];
static int worker_count;
static atomic_bool working;

static void work(void) { fake_launch(KERNEL), usleep(1000); }

static void replay(void) { fake_launch_graph(); }

static void build(void) {
    fake_capture(true);
    for (int i = 0; i < 50; i++) fake_launch(KERNEL);
    fake_capture(false);
    for (int i = 0; i < 6; i++) fake_instantiate();
    fake_launch_graph();
}

static void queue_deep(void) { fake_launch_long(10, 700); }

static void wait_long(void) { fake_launch_long(400, 0), cuCtxSynchronize(); }

static void collective(void) { fake_collective(); }

static void proxy(void) {
    long under_way = fake_gpu.collectives;
    usleep(20000);
    fake_gpu.collectives_served = under_way;
}

static void allocate(void) {
    void *volatile blocks[8];
    for (int i = 0; i < 8; i++) blocks[i] = malloc(2000 + rand() % 200000);
    for (int i = 0; i < 8; i++) free(blocks[i]);
}

static void *short_life(void *unused) { return fake_instantiate(), NULL; }

static void spawn(void) {
    pthread_t thread;
    if (!pthread_create(&thread, NULL, short_life, NULL)) pthread_join(thread, NULL);
}

static void wait_in_epoll(int milliseconds) {
    int epoll = epoll_create1(0);
    if (epoll_wait(epoll, &(struct epoll_event){0}, 1, milliseconds)) HARM("epoll_wait was interrupted");
    close(epoll);
}

static void epoll_briefly(void) { wait_in_epoll(300); }

static void epoll_for_ever(void) { wait_in_epoll(-1); }

static void receive(void) {
    int pair[2];
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 300000}, sizeof(struct timeval));
    if (read(pair[0], &(char){0}, 1) >= 0 || errno != EAGAIN) HARM("a read with a timeout was interrupted");
    close(pair[0]), close(pair[1]);
}

/* An event loop with a distant timer, which it works out anew after EINTR. */
static void await_timer(void) {
    if (epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 600000) >= 0 || errno != EINTR) abort();
}

static void *repeat(void *argument) {
    for (struct worker *worker = argument; working; worker->steps++) worker->step();
    return NULL;
}

void start_workers(const char *kind, long count) {
    static const struct {
        const char *name;
        void (*step)(void);
    } kinds[] = {
        {"work", work}, {"replay", replay}, {"build", build}, {"queue-deep", queue_deep}, {"wait-long", wait_long},
        {"collective", collective}, {"proxy", proxy}, {"allocate", allocate}, {"spawn", spawn},
        {"epoll", epoll_briefly}, {"epoll-for-ever", epoll_for_ever}, {"receive", receive}, {"timer", await_timer}, {0},
    };
    int index = 0;
    while (strcmp(kinds[index].name ?: (abort(), ""), kind)) index++;
    for (working = true; count--; worker_count++) {
        workers[worker_count].step = kinds[index].step;
        pthread_create(&workers[worker_count].thread, NULL, repeat, &workers[worker_count]);
    }
}

/* Returns once each has finished a step that it began after now. One that waits for a timer must have woken. */
void await_workers(void) {
    for (struct worker *worker = workers; worker < workers + worker_count; worker++) {
        long wanted = worker->step == await_timer ? 1 : worker->steps + 2;
        while (worker->step != epoll_for_ever && worker->steps < wanted) usleep(500);
    }
}

void stop_workers(void) {
    for (working = false; worker_count;) pthread_join(workers[--worker_count].thread, NULL);
}
