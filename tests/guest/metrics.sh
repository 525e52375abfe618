# shellcheck shell=bash
# Helpers for the cases that read the daemon's metrics.

# Here 127.0.0.1 is the host, so the daemon listens on the guest's own address. That is reached through `lo`.
GUEST_ADDRESS=127.0.0.15
busybox ip link set lo up && busybox ip address flush dev lo

#   scrape [PATH]
scrape() (
  set +x
  exec 3<>"/dev/tcp/$GUEST_ADDRESS/9809"
  printf 'GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n' "${1:-/metrics}" >&3
  sed '1{/ 200 /!q1}; 1,/^\r$/d' <&3
)

# The value of the series whose name and labels begin as this pattern does.
metric() { scrape | sed -n "s/^nbd_$1[^_].* \([^ ]*\)\$/\1/p; s/^nbd_$1 //p"; }
metric_is() { [[ $(metric "$1") == "$2" ]]; }

# The flags of the only mapping, on one line.
health() { scrape | sed -nE 's/^nbd_(up|failed|fenced|supervised|in_use)\{.* /\1=/p' | paste -sd ' '; }
