/* Threads that repeat one step until they are told to rest. */
#include "target.h"

#include <errno.h>
#include <link.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>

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

/* It is never seen in the driver, yet keeps the queue full. */
static void pace(void) {
    if (fake_gpu.busy_until < fake_now() + 300000000) fake_launch_long(50, 100000);
    usleep(5000);
}

static void fork_child(void) {
    pid_t child = fork();
    if (!child) _exit(0);
    waitpid(child, NULL, 0);
    usleep(5000);
}

static int dawdle(struct dl_phdr_info *info, size_t size, void *unused) { return usleep(300), 0; }

static void list_libraries(void) { dl_iterate_phdr(dawdle, NULL), usleep(1000); }

static void in_handler(int number) {
    for (int i = 0; i < 100; i++) {
        void *volatile block = malloc(5000);
        free(block);
    }
}

/* Its signal handler interrupts the driver, and calls libc. */
static void replay_under_signals(void) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1, ._sigev_un._tid = gettid()};
    timer_t timer;
    signal(SIGUSR1, in_handler);
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    timer_settime(timer, 0, &(struct itimerspec){{0, 1000000}, {0, 1000000}}, NULL);
    for (int i = 0; i < 20; i++) fake_launch_graph();
    timer_delete(timer);
}

static void nothing(union sigval unused) {}

/* glibc starts a thread for this that never runs the program's code. */
static void keep_timer_thread(void) {
    timer_t timer;
    timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_THREAD, .sigev_notify_function = nothing}, &timer);
    timer_delete(timer);
    usleep(5000);
}

#define PIECE_BYTES (1 << 20)

static void *send_in_two_pieces(void *fd) {
    static const char piece[PIECE_BYTES] = {[0] = 1, [PIECE_BYTES - 1] = 2};
    for (int i = 0; i < 2; i++, usleep(30000))
        if (write(*(int *)fd, piece, sizeof piece) != sizeof piece) HARM("a write was cut short");
    return NULL;
}

/* The writer and the reader each block halfway, in turn. */
static void transfer(void) {
    static char whole[2 * PIECE_BYTES];
    int pair[2];
    pthread_t writer;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    pthread_create(&writer, NULL, send_in_two_pieces, &pair[0]);
    usleep(30000);
    if (recv(pair[1], whole, sizeof whole, MSG_WAITALL) != sizeof whole) HARM("a receive was cut short");
    if (whole[PIECE_BYTES - 1] != 2 || whole[PIECE_BYTES] != 1 || whole[sizeof whole - 1] != 2) HARM("data moved");
    pthread_join(writer, NULL);
    close(pair[0]), close(pair[1]);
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
        {"epoll", epoll_briefly}, {"epoll-for-ever", epoll_for_ever}, {"receive", receive}, {"timer", await_timer},
        {"pace", pace}, {"forks", fork_child}, {"list-libraries", list_libraries}, {"signals", replay_under_signals},
        {"timer-thread", keep_timer_thread}, {"transfer", transfer}, {0},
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
