// What the bare servers share: the login to the cluster, the socket and the handshake.
#include <endian.h>
#include <errno.h>
#include <linux/nbd.h>
#include <pthread.h>
#include <rados/librados.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { OBJECT_BYTES = 4 << 20 };

static int client;
static rados_ioctx_t pool;
static const char *prefix;
static uint64_t image_bytes;

static void check(long code) {
  if (code < 0) fprintf(stderr, "bare server: %s\n", strerror(-code)), _exit(1);
}

// It lasts until the thread's next call.
static const char *object_at(uint64_t offset) {
  static __thread char name[256];
  snprintf(name, sizeof name, "%s.%016lx", prefix, offset / OBJECT_BYTES);
  return name;
}

static struct nbd_reply reply_to(const struct nbd_request *header) {
  struct nbd_reply reply = {.magic = htobe32(NBD_REPLY_MAGIC)};
  memcpy(reply.handle, header->handle, sizeof header->handle);
  return reply;
}

// The words are POOL PREFIX IMAGE-BYTES.
static void open_image(char **word) {
  rados_t cluster;
  check(rados_create(&cluster, NULL));
  check(rados_conf_read_file(cluster, NULL));
  check(rados_connect(cluster));
  check(rados_ioctx_create(cluster, word[0], &pool));
  prefix = word[1], image_bytes = atoll(word[2]);
}

// Calls `serve` for one client after the other, and never returns.
static void listen_on(const char *path, void (*serve)(FILE *input)) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  check(bind(listener, (void *)&address, sizeof address) || listen(listener, 4) ? -errno : 0);
  // The old style of handshake is one message.
  uint64_t greeting[19] = {htobe64(0x4e42444d41474943), htobe64(0x420281861253), htobe64(image_bytes),
                           htobe64((uint64_t)(NBD_FLAG_HAS_FLAGS | NBD_FLAG_SEND_FLUSH) << 32)};
  while ((client = accept(listener, NULL, NULL)) >= 0) {
    send(client, greeting, sizeof greeting, MSG_NOSIGNAL);
    FILE *input = fdopen(client, "r");
    serve(input);
    fclose(input);
  }
  check(-errno);
}
