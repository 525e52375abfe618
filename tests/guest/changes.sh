# shellcheck shell=bash
# Cases in which the image changes under a mapping. `run` has the helpers.

# shellcheck source=tests/guest/stalling.sh
source "$GUEST_TESTS/stalling.sh"

is_thawed() {
  fsfreeze --freeze mnt && fsfreeze --unfreeze mnt
}

test_a_mounted_ext4_grows_at_once() {
  local features device
  for features in 61 1; do
    rbd create "grown$features" --size 64M --rbd-default-features "$features"
    device=$(nbd map "grown$features")
    mkfs.ext4 -q "$device"
    mount "$device" mnt
    start_load
    command rbd resize --no-progress "grown$features" --size 256M
    [[ $(<"/sys/block/${device#/dev/}/size") == 524288 ]]
    resize2fs "$device"
    fallocate --length 100M mnt/large
    stop_load
    umount mnt
    e2fsck -fn "$device"
    command rbd resize --no-progress "grown$features" --size 32M --allow-shrink
    [[ $(<"/sys/block/${device#/dev/}/size") == 65536 ]]
    nbd unmap "$device"
  done
}

test_a_resize_that_waits_blocks_no_other_device_and_survives_a_kill() { kill_in_a_stalled_resize; }

test_a_request_that_stalls_after_the_first_drain_gets_no_timeout() {
  local image device reader
  map_slow_image 30
  stall_a_read
  rbd resize --no-progress "$image" --size 32M
  wait_for is_frozen
  stall_again_after_the_drain
  pgrep --parent "$(worker_pid)" --full Resize
  is_draining
  end_stall
  wait "$reader"
  wait_for has_blocks "$device" 65536
  nbd unmap "$image"
}

# Whether the file system in a snapshot would have its journal replayed.
needs_recovery() {
  local device state
  device=$(nbd map "$1")
  state=$(dumpe2fs -h "$device$2" 2>/dev/null | grep -c needs_recovery || true)
  ((state)) || e2fsck -fn "$device$2" >&2 || state=damaged
  nbd unmap "$1"
  echo "$state"
}

test_a_quiesced_snapshot_needs_no_journal_replay() {
  local image device
  rbd create locked --size 64M
  rbd create exclusive --size 64M
  rbd create plain --size 64M --image-feature layering
  for image in locked plain "exclusive --exclusive"; do
    # shellcheck disable=SC2086
    device=$(nbd map --quiesce $image)
    image=${image% *}
    echo , | sfdisk --quiet "$device"
    mkfs.ext4 -q "${device}p1"
    mount "${device}p1" mnt
    start_load
    rbd snap create --no-progress "$image@first"
    rbd snap create --no-progress "$image@second"
    wait_for is_thawed
    rbd snap create --no-progress "$image@unfrozen" --skip-quiesce
    # This fails after we have frozen, and before anybody asks us to quiesce.
    if rbd snap create --no-progress "$image@first"; then false; fi
    stop_load
    wait_for is_thawed
    umount mnt
    nbd unmap "$image"
    [[ $(needs_recovery "$image@first" p1) == 0 && $(needs_recovery "$image@second" p1) == 0 ]]
  done
  [[ $(needs_recovery locked@unfrozen p1) == 1 ]]
}

test_hooks_that_fail_dawdle_or_are_interrupted_leave_nothing_frozen() {
  rbd create hooked --size 64M
  device=$(nbd map hooked --exclusive --quiesce --quiesce-hook hook)
  mkfs.ext4 -q "$device"
  mount "$device" mnt
  if rbd snap create --no-progress hooked@missing; then false; fi

  # These have no `#!` line, and the second outlasts the 10 s after which librbd asks for the lock again.
  echo "echo \$* >>$PWD/calls; echo not today >&2; false" >hook
  chmod +x hook
  if rbd snap create --no-progress hooked@refused; then false; fi
  grep "not today" log
  echo "echo \$* >>$PWD/calls; [ \$2 = unquiesce ] || sleep 12" >hook
  rbd snap create --no-progress hooked@slow
  wait_for grep -q unquiesce calls
  [[ $(<calls) == "$device quiesce"$'\n'"$device quiesce"$'\n'"$device unquiesce" ]]
  [[ $(rbd snap ls hooked | wc -l) == 2 ]]

  echo "if [ \$2 = quiesce ]; then fsfreeze -f $PWD/mnt; touch $PWD/frozen; sleep 2; else fsfreeze -u $PWD/mnt; rm $PWD/frozen; fi" >hook
  rbd snap create --no-progress hooked@interrupted &
  wait_for test -e frozen
  kill -TERM "$(worker_pid)"
  wait_for grep -q "stopped with everything stored" log
  [[ ! -e frozen ]]
  wait
  grep "hook has frozen the device" log
  grep "hook has run to thaw" log
  nbd unmap hooked --force 2>&1 | grep "had not synced is lost"
  umount mnt

  echo "echo \$2 >>$PWD/calls; [ \$2 = unquiesce ] || kill -KILL \$(sed -n 's/.*worker_pid.: //p' $PWD/state/*/mapping.json)" >hook
  rm calls
  device=$(nbd map hooked --quiesce --quiesce-hook hook)
  timeout 5 rbd snap create --no-progress hooked@crashed || true
  wait_for grep -q unquiesce calls
  nbd unmap hooked
}

test_krbd_and_we_take_turns() {
  local ours theirs writer
  rbd create shared --size 16M
  ours=$(nbd map shared)
  theirs=$(rbd device map -o noudev shared)
  for writer in "$ours" "$theirs" "$ours" "$theirs" "$ours"; do
    head -c 64K /dev/urandom >data
    dd if=data of="$writer" bs=64K oflag=direct conv=fsync
    dd if="$ours" bs=64K count=1 iflag=direct | cmp data
    dd if="$theirs" bs=64K count=1 iflag=direct | cmp data
  done
  rbd device unmap -o noudev "$theirs"
  nbd unmap shared
}

test_a_fenced_device_fails_and_says_what_it_lost() {
  rbd create fenced --size 16M
  rbd config image set fenced rbd_cache_max_dirty_age 600
  device=$(nbd map fenced)
  dd if=/dev/urandom of="$device" bs=64K count=1 oflag=direct
  fence
  wait_for grep -q blocklisted log
  if dd if="$device" of=/dev/null bs=4K count=1 iflag=direct; then false; fi
  # With another state folder, unmap cannot know what the device holds.
  refused "it may hold writes" nbd unmap "$device" --state-dir elsewhere
  nbd unmap "$device" --state-dir elsewhere --force
  wait_for grep -q "device fails until" log
  nbd unmap "$(nbd map fenced --read-only)"
  refused "65536 bytes of writes were lost" nbd unmap fenced
  [[ -z $(ls state) ]]
}
