// An NBD server on librados that keeps every page it has seen, and has no lock, no object map and no checks.
// So it misses only on a page's first read, and shows what a cache can reach on a mixed job.
// With `store` it sends each object's written pages after a second, in one operation. With `drop` it stores no write.
// The image must be as for bare-librados.c, and each request must be for one page of 4 KiB.
//   cc -O2 -o bare-cache bare-cache.c -lrados
//   bare-cache POOL PREFIX IMAGE-BYTES SOCKET store|drop
#include <sys/mman.h>

#include "bare-nbd.h"
#include "clock.h"

enum { PAGE_BYTES = 4096, OBJECT_PAGES = OBJECT_BYTES / PAGE_BYTES, BUFFER_BYTES = 1 << 20 };
// More than a run of some seconds fills. It is ready before the first request.
enum { POPULATED_BYTES = 512 << 20 };

struct miss {
  struct nbd_reply reply;
  uint64_t page;
  char data[PAGE_BYTES];
};

struct object {
  // When its dirty pages are sent, or 0 if it has none.
  double due;
  bool was_written;
  _Atomic int in_flight;
};

// It guards all of these, and the functions down to `note_write` need it.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char **pages, *is_dirty, *unused, replies[BUFFER_BYTES];
static struct object *objects;
static size_t reply_bytes;
static bool stores;

static void send_replies(void) {
  if (reply_bytes) send(client, replies, reply_bytes, MSG_NOSIGNAL);
  reply_bytes = 0;
}

static void queue_reply(struct nbd_reply reply, const char *data) {
  if (reply_bytes + sizeof reply + PAGE_BYTES > sizeof replies) send_replies();
  memcpy(replies + reply_bytes, &reply, sizeof reply), reply_bytes += sizeof reply;
  if (data) memcpy(replies + reply_bytes, data, PAGE_BYTES), reply_bytes += PAGE_BYTES;
}

static void keep(uint64_t page, const char *data) {
  if (!pages[page]) pages[page] = unused, unused += PAGE_BYTES;
  memcpy(pages[page], data, PAGE_BYTES);
}

static void on_stored(rados_completion_t completion, void *object) {
  check(rados_aio_get_return_value(completion));
  ((struct object *)object)->in_flight--;
}

// It lets go of the mutex while librados copies the pages. One that is written meanwhile is dirty again.
static void store_object(uint64_t number) {
  uint64_t first = number * OBJECT_PAGES;
  char was_dirty[OBJECT_PAGES];
  memcpy(was_dirty, is_dirty + first, OBJECT_PAGES), memset(is_dirty + first, false, OBJECT_PAGES);
  objects[number].due = 0, objects[number].in_flight++;
  pthread_mutex_unlock(&mutex);
  rados_write_op_t operation = rados_create_write_op();
  for (uint64_t i = 0; i < OBJECT_PAGES; i++)
    if (was_dirty[i]) rados_write_op_write(operation, pages[first + i], PAGE_BYTES, i * PAGE_BYTES);
  rados_completion_t completion;
  check(rados_aio_create_completion2(&objects[number], on_stored, &completion));
  check(rados_aio_write_op_operate(operation, pool, completion, object_at(number * OBJECT_BYTES), NULL, 0));
  rados_aio_release(completion), rados_release_write_op(operation);
  pthread_mutex_lock(&mutex);
}

// Each object waits a second from its first write. The first time it waits less, so that they do not leave in bursts.
static void note_write(uint64_t page) {
  struct object *object = &objects[page / OBJECT_PAGES];
  is_dirty[page] = true;
  if (!object->due) object->due = now() + (object->was_written ? 1 : drand48()), object->was_written = true;
}

static _Noreturn void *write_back(void *unneeded) {
  for (;; usleep(2000)) {
    double time = now();
    pthread_mutex_lock(&mutex);
    for (uint64_t i = 0; i < image_bytes / OBJECT_BYTES; i++)
      if (objects[i].due && objects[i].due <= time && !objects[i].in_flight) store_object(i);
    pthread_mutex_unlock(&mutex);
  }
}

static void on_read(rados_completion_t completion, void *argument) {
  struct miss *miss = argument;
  check(rados_aio_get_return_value(completion));
  pthread_mutex_lock(&mutex);
  if (!pages[miss->page]) keep(miss->page, miss->data);
  queue_reply(miss->reply, pages[miss->page]), send_replies();
  pthread_mutex_unlock(&mutex);
  free(miss);
}

static void start_read(struct nbd_reply reply, uint64_t offset) {
  struct miss *miss = malloc(sizeof *miss);
  miss->reply = reply, miss->page = offset / PAGE_BYTES;
  rados_completion_t completion;
  check(rados_aio_create_completion2(miss, on_read, &completion));
  check(rados_aio_read(pool, object_at(offset), completion, miss->data, PAGE_BYTES, offset % OBJECT_BYTES));
  rados_aio_release(completion);
}

static void execute(const struct nbd_request *header, const char *payload) {
  uint64_t type = be32toh(header->type), offset = be64toh(header->from), page = offset / PAGE_BYTES;
  bool is_page = be32toh(header->len) == PAGE_BYTES && offset % PAGE_BYTES == 0 && offset < image_bytes;
  check(type == NBD_CMD_FLUSH || (type <= NBD_CMD_WRITE && is_page) ? 0 : -EINVAL);
  pthread_mutex_lock(&mutex);
  bool is_miss = type == NBD_CMD_READ && !pages[page];
  if (type == NBD_CMD_WRITE) keep(page, payload);
  if (type == NBD_CMD_WRITE && stores) note_write(page);
  if (type == NBD_CMD_FLUSH) {
    for (uint64_t i = 0; i < image_bytes / OBJECT_BYTES; i++)
      if (objects[i].due) store_object(i);
    pthread_mutex_unlock(&mutex), check(rados_aio_flush(pool)), pthread_mutex_lock(&mutex);
  }
  if (!is_miss) queue_reply(reply_to(header), type == NBD_CMD_READ ? pages[page] : NULL);
  pthread_mutex_unlock(&mutex);
  if (is_miss) start_read(reply_to(header), offset);
}

// All requests that have arrived are read with one call, and their hits are answered with one.
static void serve(FILE *input) {
  static char buffer[BUFFER_BYTES];
  for (ssize_t filled = 0, got; (got = read(fileno(input), buffer + filled, sizeof buffer - filled)) > 0;) {
    char *next = buffer, *end = buffer + filled + got;
    for (struct nbd_request header; next + sizeof header <= end;) {
      memcpy(&header, next, sizeof header);
      if (be32toh(header.type) == NBD_CMD_DISC) return;
      size_t length = sizeof header + (be32toh(header.type) == NBD_CMD_WRITE ? PAGE_BYTES : 0);
      if (next + length > end) break;
      execute(&header, next + sizeof header), next += length;
    }
    memmove(buffer, next, filled = end - next);
    pthread_mutex_lock(&mutex), send_replies(), pthread_mutex_unlock(&mutex);
  }
}

int main(int count, char **word) {
  check(count == 6 && (!strcmp(word[5], "store") || !strcmp(word[5], "drop")) ? 0 : -EINVAL);
  open_image(word + 1);
  stores = !strcmp(word[5], "store");
  pages = calloc(image_bytes / PAGE_BYTES, sizeof *pages), is_dirty = calloc(image_bytes / PAGE_BYTES, 1);
  objects = calloc(image_bytes / OBJECT_BYTES, sizeof *objects);
  unused = mmap(NULL, image_bytes + POPULATED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  check(unused == MAP_FAILED ? -errno : 0);
  memset(unused, 0, POPULATED_BYTES);
  pthread_t writer;
  if (stores) check(-pthread_create(&writer, NULL, write_back, NULL));
  listen_on(word[4], serve);
}
