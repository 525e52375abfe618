// An NBD server that only passes each request to librados: no cache, no lock, no object map and no checks.
// Under the same client, it shows what a server on librados's C interface can reach if it neither merges nor prefetches.
// A write is answered at once, a flush when all before it are stored, and a read from librados's own thread.
// With `handover`, that thread wakes another to answer, as it must in a server whose state belongs to an event loop.
// The image must be as for bare-librados.c, no request may exceed 2 MiB, and no read may cross an object.
//   cc -O2 -o bare-server bare-server.c -lrados
//   bare-server POOL PREFIX IMAGE-BYTES SOCKET [handover]
#include <malloc.h>
#include <sys/param.h>

#include "bare-nbd.h"

enum { REQUEST_BYTES_MAX = 2 << 20, UNSTORED_BYTES_MAX = 24 << 20, CHANGES_MAX = 1024 };

struct request {
  struct nbd_reply reply;
  uint32_t type, length;
  bool is_stored;
  char *data;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_room = PTHREAD_COND_INITIALIZER;
// The writes and flushes that are not done, in the order of their arrival.
static struct request changes[CHANGES_MAX];
static size_t oldest, next, unstored_bytes;
// The pipe for completed requests, if they are handed over.
static int completed[2] = {-1, -1};

// These two need the mutex.
static void answer(struct request *request) {
  struct iovec parts[] = {{&request->reply, sizeof request->reply}, {request->data, request->data ? request->length : 0}};
  sendmsg(client, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
}

static void answer_flushes(void) {
  for (; oldest < next && changes[oldest % CHANGES_MAX].is_stored; oldest++)
    if (changes[oldest % CHANGES_MAX].type == NBD_CMD_FLUSH) answer(&changes[oldest % CHANGES_MAX]);
}

static void finish(struct request *request) {
  pthread_mutex_lock(&mutex);
  if (request->type == NBD_CMD_READ) {
    answer(request), free(request->data), free(request);
  } else {
    request->is_stored = true, unstored_bytes -= request->length;
    answer_flushes(), pthread_cond_signal(&has_room);
  }
  pthread_mutex_unlock(&mutex);
}

static void on_complete(rados_completion_t completion, void *request) {
  check(rados_aio_get_return_value(completion));
  if (completed[1] < 0) finish(request);
  else check(write(completed[1], &request, sizeof request) < 0 ? -errno : 0);
}

static void *finish_completed(void *unused) {
  struct request *requests[64];
  for (ssize_t bytes; (bytes = read(completed[0], requests, sizeof requests)) > 0;)
    for (size_t index = 0; index < bytes / sizeof *requests; index++) finish(requests[index]);
  return unused;
}

static struct request *queue_change(struct request change, bool is_answered) {
  pthread_mutex_lock(&mutex);
  while (next - oldest == CHANGES_MAX || unstored_bytes >= UNSTORED_BYTES_MAX) pthread_cond_wait(&has_room, &mutex);
  struct request *queued = &changes[next++ % CHANGES_MAX];
  *queued = change, unstored_bytes += change.length;
  if (is_answered) answer(queued);
  answer_flushes();
  pthread_mutex_unlock(&mutex);
  return queued;
}

static void start_read(struct request request, uint64_t offset) {
  check(offset % OBJECT_BYTES + request.length <= OBJECT_BYTES ? 0 : -EINVAL);
  request.data = malloc(request.length);
  rados_completion_t completion;
  check(rados_aio_create_completion2(memcpy(malloc(sizeof request), &request, sizeof request), on_complete, &completion));
  check(rados_aio_read(pool, object_at(offset), completion, request.data, request.length, offset % OBJECT_BYTES));
  rados_aio_release(completion);
}

// Each object's part is a change of its own, and the last one has the answer.
static void start_write(struct request part, uint64_t offset, FILE *input) {
  // Writes are received into a ring that holds the backlog, as they must be if they are to outlive a server.
  static char ring[UNSTORED_BYTES_MAX + REQUEST_BYTES_MAX], *payload = ring;
  for (uint64_t end = offset + part.length; offset < end; offset += part.length, payload += part.length) {
    part.length = MIN(end - offset, OBJECT_BYTES - offset % OBJECT_BYTES);
    if (payload + part.length > ring + sizeof ring) payload = ring;
    check(fread(payload, part.length, 1, input) ? 0 : -EPIPE);
    rados_completion_t completion;
    check(rados_aio_create_completion2(queue_change(part, offset + part.length == end), on_complete, &completion));
    check(rados_aio_write(pool, object_at(offset), completion, payload, part.length, offset % OBJECT_BYTES));
    rados_aio_release(completion);
  }
}

static void serve(FILE *input) {
  struct nbd_request header;
  while (fread(&header, sizeof header, 1, input) && be32toh(header.type) != NBD_CMD_DISC) {
    uint32_t type = be32toh(header.type), length = be32toh(header.len);
    check(type <= NBD_CMD_FLUSH && length <= REQUEST_BYTES_MAX ? 0 : -EINVAL);
    struct request request = {reply_to(&header), type, length, type == NBD_CMD_FLUSH, NULL};
    if (type == NBD_CMD_READ) start_read(request, be64toh(header.from));
    if (type == NBD_CMD_WRITE) start_write(request, be64toh(header.from), input);
    if (type == NBD_CMD_FLUSH) queue_change(request, false);
  }
}

int main(int count, char **word) {
  bool hands_over = count == 6 && !strcmp(word[5], "handover");
  check(count == 5 || hands_over ? 0 : -EINVAL);
  if (hands_over) check(pipe(completed) ? -errno : -pthread_create(&(pthread_t){0}, NULL, finish_completed, NULL));
  // Large buffers are reused, or each would cost a fault for every page.
  mallopt(M_MMAP_THRESHOLD, 2 * REQUEST_BYTES_MAX), mallopt(M_TRIM_THRESHOLD, 2 * UNSTORED_BYTES_MAX);
  open_image(word + 1);
  listen_on(word[4], serve);
}
