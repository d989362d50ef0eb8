// Preloaded, it puts a program's wall clock SKEW_NS ahead. A time namespace can't: it leaves that clock alone.
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long long skew_ns;

__attribute__((constructor)) static void read_skew(void) {
    const char *text = getenv("SKEW_NS");
    skew_ns = text ? atoll(text) : 0;
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (!failed && clock == CLOCK_REALTIME) {
        long long ns = now->tv_sec * 1000000000LL + now->tv_nsec + skew_ns;
        *now = (struct timespec){ns / 1000000000, ns % 1000000000};
    }
    return failed;
}
