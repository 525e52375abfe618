# shellcheck shell=bash
# Cases for `--commit journal` and `--commit local` that do not fit in CI's time. `run` has the helpers.

# shellcheck source=tests/guest/encryption.sh
source "$GUEST_TESTS/encryption.sh"

FEATURES=exclusive-lock,object-map,journaling

network() { ip link set eth0 "$1"; }

# Writes a new block of this number to the device and to the file `model`, and flushes it.
#   commit DEVICE NUMBER
commit() {
  printf %4096s "plain text $2" | dd of=model bs=4K seek="$2" conv=notrunc
  dd if=model of="$1" bs=4K count=1 skip="$2" seek="$2" oflag=direct conv=fdatasync
}

# In `local` mode the network is down from here on, so that only the log has the commit.
commit_alone() {
  [[ $mode == journal ]] || network down
  commit "$@"
}

# Leaves of the only mapping what a power cut would.
lose_memory() {
  kill_both
  fence
  network up
  nbd unmap "$1" --force || true
  rm -rf state
}

# After each way of replacing the worker, what its successor commits must outlast the node's memory.
#   outlasts_its_workers IMAGE MAP-FLAGS...
outlasts_its_workers() {
  local device step block=-1 recoveries=0 flags=(--cookie c --rbd_cache_max_dirty_age=600 "${commit_flags[@]}" "${@:2}")
  trap 'network up' EXIT
  device=$(nbd map "$1" "${flags[@]}")
  head -c 64K /dev/zero | tee model >"$device"
  for step in kill restart detach kill-both; do
    : >log
    commit "$device" $((block += 1))
    commit_alone "$device" $((block += 1))
    case $step in
      kill) kill -KILL "$(worker_pid)" && network up && wait_for has_logged 1 "mapped on" ;;
      restart) network up && nbd restart "$1" ;;
      detach) network up && nbd detach "$1" && has_no_commit_log "$1" && nbd attach "$1" --device "$device" "${flags[@]}" ;;
      kill-both) kill_both && network up && nbd attach "$1" --device "$device" "${flags[@]}" ;;
    esac || false
    dd if="$device" bs=64K count=1 iflag=direct | cmp model
    commit "$device" $((block += 1))
    commits_to "$mode"
    [[ $step$* != restart*--exclusive* ]] || refused "has the image exclusively" nbd map "$1" --exclusive
    commit_alone "$device" $((block += 1))
    if [[ $mode == local ]]; then
      if grep -r "plain text $block" "$commit_dir"; then [[ $* != *--encryption* ]]; else [[ $* == *--encryption* ]]; fi
    fi
    lose_memory "$device"
    : >log
    device=$(nbd map "$1" "${flags[@]}")
    dd if="$device" bs=64K count=1 iflag=direct | cmp model
    if has_logged 1 "recovered .* of commits"; then ((++recoveries)); fi
  done
  # What a dead worker's socket still held may reach the journal before the OSD knows of the blocklist entry.
  [[ $mode == journal ]] || ((recoveries > 0))
  nbd unmap "$1"
  has_no_commit_log "$1"
}

plain_device() {
  use_commit "$1"
  nbd create "plain-$1" --size 64K --image-feature $FEATURES
  outlasts_its_workers "plain-$1"
  rbd export --no-progress "plain-$1" - | cmp model
}

thorough_journal_outlasts_its_workers() { plain_device journal; }
thorough_local_outlasts_its_workers() { plain_device local; }

encrypted_device() {
  use_commit "$1"
  format "encrypted-$1" --type luks2 --sector-size 4096
  rbd feature enable "encrypted-$1" journaling
  outlasts_its_workers "encrypted-$1" --exclusive "${UNLOCK[@]}"
  rbd feature disable "encrypted-$1" journaling
  modprobe -a dm-crypt xts
  with_dm_crypt "encrypted-$1" cmp -n 64K model /dev/mapper/plain
}

thorough_journal_outlasts_its_exclusive_encrypting_workers() { encrypted_device journal; }
thorough_local_outlasts_its_exclusive_encrypting_workers() { encrypted_device local; }

under_load() {
  local device flusher flags image=loaded-$1
  use_commit "$1"
  flags=(--cookie c "${commit_flags[@]}")
  nbd create "$image" --size 16M --object-size 1M --image-feature $FEATURES
  device=$(nbd map "$image" "${flags[@]}")
  start_writer "$device" 0.3
  (
    set +x
    while [[ ! -e stop ]]; do sync "$device" && nap 1 || exit; done
  ) &
  flusher=$!
  kill_worker_in_a_pause
  nbd restart "$image"
  writer_moves
  nbd detach "$image"
  nbd attach "$image" --device "$device" "${flags[@]}"
  writer_moves
  kill_both
  nbd attach "$image" --device "$device" "${flags[@]}"
  writer_moves
  rbd snap create --no-progress "$image@after"
  writer_moves
  commits_to "$1"
  touch stop
  wait "$flusher"
  check_writer "$image"
  has_no_commit_log "$image"
}

thorough_journal_loses_nothing_under_load() { under_load journal; }
thorough_local_loses_nothing_under_load() { under_load local; }

volume() {
  local device image=volume-$1
  use_commit "$1"
  export CEPH_ARGS="--id legacy"
  trap 'network up' EXIT
  nbd create "$image" --size 32M
  refused "rbd feature enable" nbd mount "$image" mnt "${commit_flags[@]}"
  rbd feature enable "$image" journaling
  device=$(nbd mount "$image" mnt "${commit_flags[@]}")
  commits_to "$1"
  fill mnt >sums
  sync -f mnt
  nbd restart "$image"
  kill -KILL "$(worker_pid)"
  echo kept >mnt/file
  nbd umount mnt
  has_no_commit_log "$image"
  rbd feature disable "$image" journaling
  [[ $device == /dev/nbd* && $(nbd mount "$image" mnt) == /dev/rbd* && $(<mnt/file) == kept ]]
  (cd mnt && md5sum --check --quiet ../sums)
  nbd umount mnt
}

thorough_mount_commits_to_the_journal() { volume journal; }
thorough_mount_commits_locally() { volume local; }
