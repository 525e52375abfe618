# shellcheck shell=bash
# Helpers for the cases that run `writer`.

start_writer() {
  "$GUEST_TESTS/writer" "$1" "${2:-0.12}" &
  writer=$!
  writer_moves
}

writer_moves() {
  rm -f progress
  wait_for test -e progress
}

# Ends the writer and the mapping, and has stock rbd judge the image.
check_writer() {
  touch stop
  wait "$writer"
  rm stop
  nbd unmap "$1"
  rbd export --no-progress "$1" - | cmp model
}

has_logged() { (($(grep -c "$2" log || true) >= $1)); }

# Sets `commit_flags` for this mode. `local` needs a guest with a DISK.
# shellcheck disable=SC2034
use_commit() {
  mode=$1 commit_dir=/run/disk/${PWD##*/} commit_flags=(--commit "$1")
  [[ $1 != local ]] || commit_flags+=(--commit-dir "$commit_dir" --commit-log-size 1M)
}

has_no_commit_log() {
  [[ $(rbd image-meta list "$1") != *rbd_nbd_commit_log* ]] && ! compgen -G "$commit_dir/*"
}

kill_both() {
  local supervisor worker
  supervisor=$(supervisor_pid) worker=$(worker_pid)
  kill -STOP "$supervisor"
  kill -KILL "$worker" "$supervisor"
  wait_for have_ended "$supervisor" "$worker"
}

# Pauses the cluster, and waits until that has left writes in the cache.
pause_under_writer() {
  touch no-reads
  writer_moves
  ceph osd pause
  trap 'ceph osd unpause' EXIT
  sleep 2
}

unpause() {
  ceph osd unpause
  trap - EXIT
  rm no-reads
}

kill_worker_in_a_pause() {
  pause_under_writer
  kill -KILL "$(worker_pid)"
  wait_for has_logged 1 "starting another"
  unpause
  wait_for has_logged 1 "recovered .*B of writes"
  writer_moves
}
