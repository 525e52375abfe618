#include <stdio.h>
#include <stdlib.h>

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

// Prints a client's result in the shape of fio's JSON. All times are in seconds.
static void report(size_t requests, double seconds, double *waits, size_t count) {
  qsort(waits, count, sizeof *waits, ascending);
  printf("{\"jobs\": [{\"read\": {\"total_ios\": 0}, \"write\": {\"total_ios\": %zu, \"runtime\": %f, "
         "\"clat_ns\": {\"percentile\": {\"99.000000\": %f}}}}]}\n",
         requests, seconds * 1e3, waits[count * 99 / 100] * 1e9);
}
