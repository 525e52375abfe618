// An NBD server that only passes each request to librados: no cache, no lock, no object map and no checks.
// Under the same client, it shows what a server on librados's C interface can reach if it neither merges nor prefetches.
// A write is answered at once, a flush when all before it are stored, and a read from librados's own thread.
// The image must be as for bare-librados.c, and no request may cross an object or exceed 1 MiB.
//   cc -O2 -o bare-server bare-server.c -lrados
//   bare-server POOL PREFIX IMAGE-BYTES SOCKET
#include <endian.h>
#include <errno.h>
#include <linux/nbd.h>
#include <malloc.h>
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

enum { OBJECT_BYTES = 4 << 20, REQUEST_BYTES_MAX = 1 << 20, UNSTORED_BYTES_MAX = 24 << 20, CHANGES_MAX = 1024 };

struct request {
  struct nbd_reply reply;
  uint32_t type, length;
  bool is_stored;
  char *data;
};

static int client;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_room = PTHREAD_COND_INITIALIZER;
// The writes and flushes that are not done, in the order of their arrival.
static struct request changes[CHANGES_MAX];
static size_t oldest, next, unstored_bytes;

static void check(long code) {
  if (code < 0) fprintf(stderr, "bare-server: %s\n", strerror(-code)), _exit(1);
}

// These two need the mutex.
static void answer(struct request *request) {
  struct iovec parts[] = {{&request->reply, sizeof request->reply}, {request->data, request->data ? request->length : 0}};
  sendmsg(client, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
}

static void answer_flushes(void) {
  for (; oldest < next && changes[oldest % CHANGES_MAX].is_stored; oldest++)
    if (changes[oldest % CHANGES_MAX].type == NBD_CMD_FLUSH) answer(&changes[oldest % CHANGES_MAX]);
}

static void on_complete(rados_completion_t completion, void *argument) {
  struct request *request = argument;
  check(rados_aio_get_return_value(completion));
  pthread_mutex_lock(&mutex);
  if (request->type == NBD_CMD_READ) {
    answer(request), free(request->data), free(request);
  } else {
    request->is_stored = true, unstored_bytes -= request->length;
    answer_flushes(), pthread_cond_signal(&has_room);
  }
  pthread_mutex_unlock(&mutex);
}

static struct request *queue_change(struct request change) {
  pthread_mutex_lock(&mutex);
  while (next - oldest == CHANGES_MAX || unstored_bytes >= UNSTORED_BYTES_MAX) pthread_cond_wait(&has_room, &mutex);
  struct request *queued = &changes[next++ % CHANGES_MAX];
  *queued = change, unstored_bytes += change.length;
  if (change.type == NBD_CMD_WRITE) answer(queued);
  answer_flushes();
  pthread_mutex_unlock(&mutex);
  return queued;
}

static void serve(FILE *input, rados_ioctx_t pool, const char *prefix) {
  // Writes are received into a ring that holds the backlog, as they must be if they are to outlive a server.
  static char ring[UNSTORED_BYTES_MAX + REQUEST_BYTES_MAX];
  char *payload = ring;
  struct nbd_request header;
  while (fread(&header, sizeof header, 1, input) && be32toh(header.type) != NBD_CMD_DISC) {
    uint32_t type = be32toh(header.type), length = be32toh(header.len);
    uint64_t object = be64toh(header.from) / OBJECT_BYTES, offset = be64toh(header.from) % OBJECT_BYTES;
    check(type <= NBD_CMD_FLUSH && length <= REQUEST_BYTES_MAX && offset + length <= OBJECT_BYTES ? 0 : -EINVAL);
    struct request request = {{.magic = htobe32(NBD_REPLY_MAGIC)}, type, length, type == NBD_CMD_FLUSH, NULL};
    memcpy(request.reply.handle, header.handle, sizeof header.handle);
    if (type == NBD_CMD_FLUSH) {
      queue_change(request);
      continue;
    }
    char name[256];
    snprintf(name, sizeof name, "%s.%016lx", prefix, object);
    rados_completion_t completion;
    if (type == NBD_CMD_READ) {
      request.data = malloc(length);
      struct request *kept = memcpy(malloc(sizeof request), &request, sizeof request);
      check(rados_aio_create_completion2(kept, on_complete, &completion));
      check(rados_aio_read(pool, name, completion, request.data, length, offset));
    } else {
      if (payload + length > ring + sizeof ring) payload = ring;
      check(fread(payload, length, 1, input) ? 0 : -EPIPE);
      check(rados_aio_create_completion2(queue_change(request), on_complete, &completion));
      check(rados_aio_write(pool, name, completion, payload, length, offset));
      payload += length;
    }
    rados_aio_release(completion);
  }
}

int main(int count, char **word) {
  check(count == 5 ? 0 : -EINVAL);
  // Large buffers are reused, or each would cost a fault for every page.
  mallopt(M_MMAP_THRESHOLD, 2 * REQUEST_BYTES_MAX), mallopt(M_TRIM_THRESHOLD, 2 * UNSTORED_BYTES_MAX);
  rados_t cluster;
  rados_ioctx_t pool;
  check(rados_create(&cluster, NULL));
  check(rados_conf_read_file(cluster, NULL));
  check(rados_connect(cluster));
  check(rados_ioctx_create(cluster, word[1], &pool));
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strncpy(address.sun_path, word[4], sizeof address.sun_path - 1);
  int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  check(bind(listener, (void *)&address, sizeof address) || listen(listener, 4) ? -errno : 0);
  // The old style of handshake is one message.
  uint64_t greeting[19] = {htobe64(0x4e42444d41474943), htobe64(0x420281861253), htobe64(atoll(word[3])),
                           htobe64((uint64_t)(NBD_FLAG_HAS_FLAGS | NBD_FLAG_SEND_FLUSH) << 32)};
  while ((client = accept(listener, NULL, NULL)) >= 0) {
    send(client, greeting, sizeof greeting, MSG_NOSIGNAL);
    FILE *input = fdopen(client, "r");
    serve(input, pool, word[2]);
    fclose(input);
  }
  check(-errno);
}
