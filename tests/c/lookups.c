/* Looks up each name on standard input with getaddrinfo, each in a thread of its own so that one
 * that stalls delays no other. The argument is the gap between starts, in microseconds; without it
 * they run in turn. Prints a line for each: the name, the microseconds it took, and its addresses. */
#include <netdb.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MAX_NAMES = 1024 };

static long long microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

static void *look_up(void *name) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found = NULL;
    long long started = microseconds();
    int failed = getaddrinfo(name, NULL, &hints, &found);
    long long took = microseconds() - started;

    flockfile(stdout);
    printf("%s %lld", (char *)name, took);
    for (struct addrinfo *each = failed ? NULL : found; each; each = each->ai_next) {
        char text[64];
        if (!getnameinfo(each->ai_addr, each->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST))
            printf(" %s", text);
    }
    putchar('\n');
    funlockfile(stdout);
    return NULL;
}

int main(int count, char **arguments) {
    static char names[MAX_NAMES][256];
    static pthread_t threads[MAX_NAMES];
    int started = 0;
    while (count == 1 && scanf("%255s", names[0]) == 1)
        look_up(names[0]);
    for (; count == 2 && started < MAX_NAMES && scanf("%255s", names[started]) == 1; started++) {
        if (pthread_create(&threads[started], NULL, look_up, names[started]))
            return 1;
        usleep(atoi(arguments[1]));
    }
    for (int each = 0; each < started; each++)
        pthread_join(threads[each], NULL);
    return 0;
}
