/* Signals the agent's holder at a chosen step. A seccomp filter reports each of its ptrace calls to a second
 * process, which counts them. */
#include "target.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static struct {
    atomic_int steps_left, signal, at_program, done;
} *orders;

static void strike(pid_t holder, pid_t program) {
    kill(orders->at_program ? program : holder, orders->signal);
    if (orders->at_program && orders->signal == SIGSTOP) usleep(50000), kill(program, SIGCONT);
    orders->done++;
}

void start_saboteur(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ptrace, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    orders = mmap(NULL, sizeof *orders, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &(struct sock_fprog){4, filter});
    if (listener < 0) abort();
    if (fork()) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call)) continue;
        if (--orders->steps_left == 0) strike(call.pid, getppid());
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE});
    }
}

/* "STEP SIGNAL holder" or "STEP SIGNAL program". */
void sabotage(const char *order) {
    int step, signal;
    sscanf(order, "%d %d", &step, &signal);
    orders->signal = signal;
    orders->at_program = strstr(order, "program") != NULL;
    orders->done = 0;
    orders->steps_left = step;
}

int sabotaged(void) { return orders ? orders->done : 0; }
