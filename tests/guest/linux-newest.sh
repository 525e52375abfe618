# shellcheck shell=bash
# Cases for Debian's newest kernel. `run` has the helpers.

# shellcheck source=tests/guest/writing.sh
source "$GUEST_TESTS/writing.sh"

has_blocks() { [[ $(<"/sys/block/${1#/dev/}/size") == "$2" ]]; }

test_a_file_system_and_random_writes_on_three_replicas() {
  local pool=triple$BOOT device
  ceph osd pool create "$pool" 4 4 replicated --size 3
  on-host rbd pool init "$pool"
  nbd create "$pool/files" --size 64M
  device=$(nbd map "$pool/files")
  mkfs.ext4 -q "$device"
  mount "$device" mnt
  fill mnt >sums
  start_load
  rbd resize --no-progress "$pool/files" --size 128M
  has_blocks "$device" 262144
  resize2fs "$device"
  kill -KILL "$(worker_pid)"
  wait_for has_logged 2 "mapped on"
  stop_load
  umount mnt
  nbd unmap "$device"
  [[ -z $(ls state) && $(rbd status "$pool/files") == "Watchers: none" ]]
  device=$(nbd map "$pool/files" --read-only)
  check_file_system ext4 "$device"
  verify "$device"
  nbd unmap "$device"

  nbd create "$pool/blocks" --size 8M --object-size 1M
  start_writer "$(nbd map "$pool/blocks")" 0.02
  kill -KILL "$(worker_pid)"
  wait_for has_logged 5 "mapped on"
  writer_moves
  check_writer "$pool/blocks"
  ceph osd map "$pool" rbd_directory | grep -E 'acting \(\[[0-9],[0-9],[0-9]\]'
  ceph osd pool rm "$pool" "$pool" --yes-i-really-really-mean-it
}

test_a_resize_drops_the_page_cache() {
  local image=cached$BOOT device
  nbd create "$image" --size 16M
  device=$(nbd map "$image")
  echo 2048,4096 | sfdisk --quiet "$device"
  # The cache lasts while they are open, and an open partition keeps the kernel from reading the table again.
  exec 3<"$device" 4<"${device}p1"
  head -c 64K /dev/zero | tr '\0' x | dd of="$device" bs=64K seek=32 iflag=fullblock oflag=direct
  [[ $(dd if="$device" bs=1 count=1 skip=2M)$(dd if="${device}p1" bs=1 count=1 skip=1M) == xx ]]
  rbd resize --no-progress "$image" --size 2M --allow-shrink
  wait_for has_logged 1 "resized to"
  rbd resize --no-progress "$image" --size 16M
  wait_for has_logged 2 "resized to"
  cmp -n 64K -i 2M:0 "$device" /dev/zero
  cmp -n 64K -i 1M:0 "${device}p1" /dev/zero
  exec 3<&- 4<&-
  nbd unmap "$image"
}

test_notrim_frees_nothing_and_no_request_is_too_large_for_a_timeout() {
  local image=zeroed$BOOT device queue
  nbd create "$image" --size 4G
  # This leaves a free device on which the kernel would go on sending WRITE_ZEROES.
  device=$(nbd map "$image") queue=/sys/block/${device#/dev/}/queue
  dd if=/dev/urandom of="$device" bs=64K count=1 oflag=direct conv=fsync
  nbd detach "$image"
  /usr/bin/python3 -c 'import fcntl; NBD_CLEAR_SOCK = 0xab04; fcntl.ioctl(0, NBD_CLEAR_SOCK)' <"$device"
  [[ ! -e $queue/../pid && $(<"$queue/write_zeroes_max_bytes") != 0 ]]

  nbd map "$image" --device "$device" --notrim
  if fallocate --punch-hole --length 4M "$device" || blkdiscard --force "$device"; then false; fi
  if cmp -n 64K "$device" /dev/zero; then false; fi
  nbd unmap "$image"

  nbd map "$image" --device "$device" --io-timeout 3
  [[ $(<"$queue/write_zeroes_max_bytes") == 0 && $(<"$queue/discard_max_bytes") == $((32 << 20)) ]]
  blkdiscard --force --zeroout --length 8M "$device"
  cmp -n 64K "$device" /dev/zero
  blkdiscard --force "$device"
  nbd unmap "$image"
  nbd map "$image" --device "$device"
  (($(<"$queue/discard_max_bytes") > 1 << 30 && $(<"$queue/write_zeroes_max_bytes") > 0))
  nbd unmap "$image"
}

test_a_forced_unmap_ends_though_the_socket_is_full() {
  local image=full$BOOT device writer
  nbd create "$image" --size 512M
  device=$(nbd map "$image" --cache-size 4M)
  ceph osd pause
  trap 'ceph osd unpause' EXIT
  dd if=/dev/zero of="$device" bs=1M count=100 conv=fsync &
  writer=$!
  wait_for grep -qs sock_alloc_send_pskb /proc/[0-9]*/wchan
  timeout --signal KILL 30 nbd unmap "$image" --force --drain-timeout 1 2>&1 | grep "were lost"
  if wait "$writer"; then false; fi
  ceph osd unpause
  trap - EXIT
  [[ -z $(ls state) ]]
}

# Maps an image whose reads can be held up.
map_slow_image() {
  image=slow$BOOT$RANDOM
  nbd create "$image" --size 16M --image-feature layering
  nbd create other --size 1M --store store
  device=$(nbd map "$image" "$@")
}

is_reading() { [[ $(<"/sys/block/${device#/dev/}/inflight") =~ ^\ *[1-9] ]]; }
is_frozen() { grep -qs blk_mq_freeze_queue_wait /proc/[0-9]*/task/*/wchan; }

stall_a_read() {
  rbd config image set "$image" rbd_qos_read_bps_limit 1024
  nap 1
  dd if="$device" of=/dev/null bs=1M count=3 iflag=direct &
  reader=$!
  nap 1
  wait_for is_reading
}

end_stall() { rbd config image remove "$image" rbd_qos_read_bps_limit; }

map_another_device() {
  timeout --signal KILL "$1" nbd map other --store store --state-dir elsewhere
  nbd unmap other --state-dir elsewhere
}

test_a_resize_that_waits_blocks_no_other_device_and_survives_a_kill() {
  local image device reader
  map_slow_image
  stall_a_read
  rbd resize --no-progress "$image" --size 32M
  wait_for is_frozen
  map_another_device 30
  kill -KILL "$(worker_pid)"
  wait_for has_logged 3 "mapped on"
  end_stall
  wait "$reader"
  wait_for has_logged 1 "resized to"
  has_blocks "$device" 65536
  [[ $(<"/sys/block/${device#/dev/}/queue/io_timeout") == 2000 ]]
  nbd unmap "$image"
}

thorough_a_kill_inside_the_drivers_resize_blocks_other_devices_only_for_a_while() {
  local image device reader helper
  map_slow_image --reattach-timeout 300
  stall_a_read
  rbd resize --no-progress "$image" --size 32M
  wait_for is_frozen
  # The worker learns that the queue is drained only when another read is stalled. After a slow drain it drains again.
  while helper=$(pgrep --parent "$(worker_pid)" --full DrainQueue); do
    kill -STOP "$helper"
    end_stall
    wait "$reader"
    stall_a_read
    kill -CONT "$helper"
    wait_for test ! -e "/proc/$helper"
    wait_for is_frozen
  done
  pgrep --parent "$(worker_pid)" --full Resize
  kill -KILL "$(holder_pid)" "$(worker_pid)"
  map_another_device 240
  if wait "$reader"; then false; fi
  nbd unmap "$image" --force
}
