# shellcheck shell=bash
# What scripts/kill-storm runs. It is too long for CI.

# shellcheck source=tests/guest/writing.sh
source "$GUEST_TESTS/writing.sh"

# Prints the median and the longest of the numbers in a file.
spread() { sort -n "$1" | awk '{all[NR] = $1} END {print NR " times, median " all[int((NR + 1) / 2)] " s, longest " all[NR] " s"}'; }

# Runs a command on a steady mapping, and appends to a file the longest that any request has waited meanwhile.
measure() {
  : >pauses
  "${@:2}"
  sleep 5
  writer_moves
  (echo 0.1 && cat pauses) | sort -n | tail -1 >>"$1"
}

kill_worker() { kill -KILL "$(worker_pid)"; }

storm() {
  local device count
  set +x
  nbd create storm --size 64M
  device=$(nbd map storm --cookie c)
  start_writer "$device" 0.005
  for ((count = 1; count <= KILLS; count++)); do
    # Many of these hit a worker that is still recovering.
    sleep "$((RANDOM % 3)).$((RANDOM % 10))"
    if ((RANDOM % 5 == 0)); then
      kill_both 2>/dev/null || true
      nbd attach storm --device "$device" --cookie c >/dev/null
    else
      until kill_worker 2>/dev/null; do sleep 0.05; done
    fi
    ((count % 3)) || writer_moves
  done
  writer_moves
  for _ in {1..10}; do
    measure kills kill_worker
    measure restarts nbd restart storm
  done
  count=$(<progress)
  check_writer storm
  echo "$KILLS random kills under $count writes, $(grep -c recovered log) replays in all, and nothing lost"
  echo "pause for a killed worker: $(spread kills)"
  echo "pause for a restart: $(spread restarts)"
}
