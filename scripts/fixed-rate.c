// Sends the requests of the job mixed-zipf on a schedule, and counts each read's wait from when it was due.
// fio's own rate limit holds requests back while one is slow, which hides most of a stall.
// It runs for twice SECONDS, and measures only the second half, since a cold cache cannot keep up.
//   cc -O2 -o fixed-rate fixed-rate.c -lnbd -lm
//   fixed-rate URI IOPS SECONDS
#define _GNU_SOURCE
#include <libnbd.h>
#include <math.h>
#include <poll.h>
#include <stdint.h>
#include <string.h>
#include <sys/prctl.h>

#include "clock.h"
#include "report.h"

enum { PAGE_BYTES = 4096 };
static const double READ_SHARE = 0.7, ZIPF_EXPONENT = 1.1;

static double *waits, began, rate;
static size_t measured_from, measured;

static void check(long code) {
  if (code < 0) fprintf(stderr, "fixed-rate: %s\n", nbd_get_error()), exit(1);
}

// Its argument is the request's number if that is a read, and else 0.
static int on_reply(void *number, int *error) {
  if (*error) fprintf(stderr, "fixed-rate: %s\n", strerror(*error)), exit(1);
  if ((size_t)number >= measured_from) waits[measured++] = now() - began - (size_t)number / rate;
  return 1;
}

// The offsets of all requests. A page's rank is scattered by a prime, as fio does by a hash.
static uint64_t *draw_offsets(size_t count, uint64_t pages) {
  double *sums = malloc(pages * sizeof *sums), sum = 0;
  for (uint64_t rank = 0; rank < pages; rank++) sums[rank] = sum += pow(rank + 1, -ZIPF_EXPONENT);
  uint64_t *offsets = malloc(count * sizeof *offsets);
  for (size_t i = 0; i < count; i++) {
    double drawn = drand48() * sum;
    uint64_t low = 0, high = pages - 1;
    while (low < high)
      if (sums[(low + high) / 2] < drawn) low = (low + high) / 2 + 1;
      else high = (low + high) / 2;
    offsets[i] = low * 2654435761 % pages * PAGE_BYTES;
  }
  return offsets;
}

static void move_on(struct nbd_handle *nbd, double until) {
  short events = POLLIN | (nbd_aio_get_direction(nbd) & LIBNBD_AIO_DIRECTION_WRITE ? POLLOUT : 0);
  struct pollfd socket = {nbd_aio_get_fd(nbd), events};
  ppoll(&socket, 1, &(struct timespec){0, fmax(until - now(), 0) * 1e9}, NULL);
  if (socket.revents) check(socket.revents & ~POLLOUT ? nbd_aio_notify_read(nbd) : nbd_aio_notify_write(nbd));
}

int main(int count, char **word) {
  if (count != 4 || (rate = atof(word[2])) < 2 || atoi(word[3]) < 1) return fputs("fixed-rate URI IOPS SECONDS\n", stderr), 2;
  struct nbd_handle *nbd = nbd_create();
  check(nbd_connect_uri(nbd, word[1]));
  static char written[PAGE_BYTES], read[PAGE_BYTES];
  for (size_t i = 0; i < PAGE_BYTES; i++) written[i] = lrand48();
  measured_from = rate * atoi(word[3]), waits = calloc(measured_from, sizeof *waits);
  size_t total = 2 * measured_from;
  uint64_t *offsets = draw_offsets(total, nbd_get_size(nbd) / PAGE_BYTES);
  prctl(PR_SET_TIMERSLACK, 1), began = now();
  for (size_t sent = 0; sent < total; move_on(nbd, began + sent / rate))
    for (; sent < total && began + sent / rate <= now(); sent++)
      check(drand48() < READ_SHARE
                ? nbd_aio_pread(nbd, read, PAGE_BYTES, offsets[sent], (nbd_completion_callback){on_reply, (void *)sent}, 0)
                : nbd_aio_pwrite(nbd, written, PAGE_BYTES, offsets[sent], (nbd_completion_callback){on_reply}, 0));
  while (nbd_aio_in_flight(nbd) > 0) check(nbd_poll(nbd, -1));
  report(total, now() - began, waits, measured);
  check(nbd_flush(nbd, 0)), check(nbd_shutdown(nbd, 0));
}
