/* Stands in for a VMM that is linked with musl, as Cloud Hypervisor's releases are. It makes the
 * system calls in which that differs from glibc, says how that went, and makes one that no VMM may.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int refused;

/* A call may fail for any other reason: the jail has next to no files. */
#define TRY(call) (errno = 0, (call), errno == ENOSYS && (refused = fprintf(stderr, #call " ")))

static void ignore(int signal) {}

static void *vcpu(void *argument) { return argument; }

int main(int count, char **arguments) {
    if (!strcmp(arguments[1], "--version"))
        return printf("QEMU emulator version 10.0.0\n") < 0;
    if (!strcmp(arguments[1], "-L"))
        return printf("%s\n", FIRMWARE) < 0;

    struct stat status;
    pthread_t thread;
    int ends[2];
    signal(SIGRTMIN, ignore);
    TRY(open("/dev/null", O_RDONLY));
    TRY(stat("/template", &status));
    TRY(lstat("/template", &status));
    TRY(pipe(ends));
    TRY(errno = pthread_create(&thread, NULL, vcpu, NULL));
    TRY(errno = pthread_kill(pthread_self(), SIGRTMIN));
    TRY(syscall(SYS_preadv2, -1, 0, 0, 0, 0, 0));
    TRY(syscall(SYS_pwritev2, -1, 0, 0, 0, 0, 0));
    TRY(unlink("/vm/disk.raw"));
    if (errno == 0)
        refused = fprintf(stderr, "its disk could be removed ");
    fprintf(stderr, refused ? "failed\n" : "every call was admitted\n");
    return mount("none", "/vm", "tmpfs", 0, NULL) != 0;
}
