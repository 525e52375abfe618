/* Preloaded into one process: its TCP connections fail for as long as the file $CUT_FILE exists.
   cc -shared -fPIC -o cut.so cut.c; LD_PRELOAD=./cut.so CUT_FILE=cut nbd serve ... */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* Sets errno if so, and otherwise leaves it alone. */
static bool is_cut(int fd) {
  const char *file = getenv("CUT_FILE");
  int protocol = 0, before = errno;
  socklen_t length = sizeof protocol;
  bool cut = file && access(file, F_OK) == 0 && getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &length) == 0 &&
             protocol == IPPROTO_TCP;
  errno = cut ? ENETUNREACH : before;
  return cut;
}

#define UNLESS_CUT(function, fd, ...)               \
  static __typeof__(function) *next;                \
  if (!next) next = dlsym(RTLD_NEXT, #function);    \
  return is_cut(fd) ? -1 : next(fd, __VA_ARGS__)

int connect(int fd, const struct sockaddr *address, socklen_t length) { UNLESS_CUT(connect, fd, address, length); }
ssize_t sendmsg(int fd, const struct msghdr *message, int flags) { UNLESS_CUT(sendmsg, fd, message, flags); }
ssize_t read(int fd, void *buffer, size_t length) { UNLESS_CUT(read, fd, buffer, length); }
