/* Looks up each argument with getaddrinfo, or with c-ares if ARES is defined, and prints a line of
 * addresses for each. If LOOKUPS is "canonical", the line ends with "=" and the canonical name. */
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_address(const struct sockaddr *address, socklen_t len) {
    char text[64];
    if (!getnameinfo(address, len, text, sizeof text, NULL, 0, NI_NUMERICHOST))
        printf("%s ", text);
}

#ifdef ARES
#include <ares.h>

static void print_result(void *is_canonical, int status, int timeouts, struct ares_addrinfo *found) {
    (void)timeouts;
    if (status != ARES_SUCCESS)
        return;
    for (struct ares_addrinfo_node *each = found->nodes; each; each = each->ai_next)
        print_address(each->ai_addr, each->ai_addrlen);
    const char *name = found->name;
    for (struct ares_addrinfo_cname *each = found->cnames; each; each = each->next)
        name = each->name;
    if (*(int *)is_canonical && found->nodes)
        printf("=%s", name);
    ares_freeaddrinfo(found);
}

static void look_up(const char *name, int is_canonical) {
    struct ares_addrinfo_hints hints = {.ai_flags = is_canonical ? ARES_AI_CANONNAME : 0};
    ares_channel channel;
    if (ares_init(&channel) != ARES_SUCCESS)
        exit(1);
    ares_getaddrinfo(channel, name, NULL, &hints, print_result, &is_canonical);
    for (;;) {
        fd_set readable, writable;
        struct timeval wait;
        FD_ZERO(&readable);
        FD_ZERO(&writable);
        int count = ares_fds(channel, &readable, &writable);
        if (!count)
            break;
        select(count, &readable, &writable, NULL, ares_timeout(channel, NULL, &wait));
        ares_process(channel, &readable, &writable);
    }
    ares_destroy(channel);
}
#else
static void look_up(const char *name, int is_canonical) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = is_canonical ? AI_CANONNAME : 0};
    struct addrinfo *found;
    if (getaddrinfo(name, NULL, &hints, &found))
        return;
    for (struct addrinfo *each = found; each; each = each->ai_next)
        print_address(each->ai_addr, each->ai_addrlen);
    if (is_canonical)
        printf("=%s", found->ai_canonname);
    freeaddrinfo(found);
}
#endif

int main(int count, char **names) {
    const char *mode = getenv("LOOKUPS");
    for (int at = 1; at < count; at++) {
        look_up(names[at], mode && !strcmp(mode, "canonical"));
        putchar('\n');
    }
    return 0;
}
