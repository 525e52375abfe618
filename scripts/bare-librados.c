// Sends a job's requests straight to an image's objects, with no NBD, no cache and no object map.
// That is what librados and the OSDs cost by themselves. It prints the result in the shape of fio's JSON.
// Writes destroy the image's data. The image must have objects of 4 MiB, and have no snapshot.
//   cc -O2 -o bare-librados bare-librados.c -lrados
//   bare-librados POOL PREFIX IMAGE-BYTES read|write|randread|randwrite BLOCK-BYTES DEPTH WRITES-PER-FLUSH
//     WRITES-PER-OPERATION SECONDS
#include <errno.h>
#include <rados/librados.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "clock.h"
#include "report.h"

enum { OBJECT_BYTES = 4 << 20, DEPTH_MAX = 256, REQUESTS_MAX = 1 << 24 };

struct request {
  rados_completion_t completion;
  double began;
  char *data;
};

static double waits[REQUESTS_MAX];
static size_t answered;

static void check(int code) {
  if (code < 0) fprintf(stderr, "bare-librados: %s\n", strerror(-code)), _exit(1);
}

// Without a callback, the messenger's thread wakes ours directly. But requests can be waited for only one by one.
static void finish(struct request *request) {
  if (!request->completion) return;
  rados_aio_wait_for_complete(request->completion);
  check(rados_aio_get_return_value(request->completion));
  rados_aio_release(request->completion);
  request->completion = NULL;
  waits[answered++] = now() - request->began;
}

int main(int count, char **word) {
  check(count == 10 && atoi(word[6]) <= DEPTH_MAX ? 0 : -EINVAL);
  uint64_t size = atoll(word[3]), block = atoll(word[5]), depth = atoll(word[6]), per_flush = atoll(word[7]);
  uint64_t extents = atoll(word[8]), share = OBJECT_BYTES / extents;
  bool is_random = strstr(word[4], "rand"), is_read = strstr(word[4], "read");
  rados_t cluster;
  rados_ioctx_t pool;
  check(rados_create(&cluster, NULL));
  check(rados_conf_read_file(cluster, NULL));
  check(rados_connect(cluster));
  check(rados_ioctx_create(cluster, word[1], &pool));
  static struct request requests[DEPTH_MAX];
  srandom(getpid());
  for (uint64_t i = 0; i < depth; i++) {
    requests[i].data = malloc(block);
    for (uint64_t byte = 0; byte < block; byte++) requests[i].data[byte] = random();
  }
  double began = now(), deadline = began + atof(word[9]);
  for (uint64_t sent = 0; sent < REQUESTS_MAX && now() < deadline; sent++) {
    if (per_flush && sent % per_flush == 0)
      for (uint64_t i = 0; i < depth; i++) finish(&requests[i]);
    struct request *request = &requests[sent % depth];
    finish(request);
    uint64_t offset = (is_random ? (uint64_t)random() : sent) % (size / block) * block;
    char object[256];
    snprintf(object, sizeof object, "%s.%016lx", word[2], offset / OBJECT_BYTES);
    request->began = now();
    check(rados_aio_create_completion2(NULL, NULL, &request->completion));
    if (is_read) {
      check(rados_aio_read(pool, object, request->completion, request->data, block, offset % OBJECT_BYTES));
      continue;
    }
    rados_write_op_t operation = rados_create_write_op();
    for (uint64_t i = 0; i < extents; i++)
      rados_write_op_write(operation, request->data, block, i * share + (i ? random() * block : offset) % share);
    check(rados_aio_write_op_operate(operation, pool, request->completion, object, NULL, 0));
    rados_release_write_op(operation);
  }
  for (uint64_t i = 0; i < depth; i++) finish(&requests[i]);
  report(answered * extents, now() - began, waits, answered);
  fflush(stdout);
  _exit(0);
}
