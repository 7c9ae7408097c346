// Preloaded into mpirun and its daemons: a socket bound to every interface gets STOPLINE_MPI_ADDRESS alone.

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int fd, const struct sockaddr *place, socklen_t size) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_storage room;
    } copy = {0};
    const char *text = getenv("STOPLINE_MPI_ADDRESS");
    struct in_addr address;
    if (!text || inet_pton(AF_INET, text, &address) != 1 || !place || size > sizeof copy) {
        return syscall(SYS_bind, fd, place, size);
    }
    memcpy(&copy, place, size);
    if (copy.any.sa_family == AF_INET && copy.v4.sin_addr.s_addr == INADDR_ANY) {
        copy.v4.sin_addr = address;
    } else if (copy.any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&copy.v6.sin6_addr)) {
        memset(copy.v6.sin6_addr.s6_addr + 10, 0xff, 2);  // ::ffff:a.b.c.d is IPv6's name for the address
        memcpy(copy.v6.sin6_addr.s6_addr + 12, &address, 4);
    }
    return syscall(SYS_bind, fd, &copy, size);
}
