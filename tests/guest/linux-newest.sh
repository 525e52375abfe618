# shellcheck shell=bash
# Cases for Debian's newest kernel. `run` has the helpers.

# shellcheck source=tests/guest/stalling.sh
source "$GUEST_TESTS/stalling.sh"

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

  # An emulated guest beside other tests cannot be sure to meet a timeout of seconds.
  local seconds=30
  [[ -z $THOROUGH ]] || seconds=3
  nbd map "$image" --device "$device" --io-timeout "$seconds"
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
  stop_osds
  # Large requests bypass so small a cache, so this is the write that is lost.
  dd if=/dev/zero of="$device" bs=4K count=1 oflag=direct
  dd if=/dev/zero of="$device" bs=1M count=100 conv=fsync &
  writer=$!
  wait_for grep -qs sock_alloc_send_pskb /proc/[0-9]*/wchan
  timeout --signal KILL 30 nbd unmap "$image" --force --drain-timeout 1 2>&1 | grep "were lost"
  if wait "$writer"; then false; fi
  continue_osds
  [[ -z $(ls state) ]]
}

test_a_resize_that_waits_blocks_no_other_device_and_survives_a_kill() { kill_in_a_stalled_resize; }

thorough_a_kill_inside_the_drivers_resize_blocks_other_devices_only_for_a_while() {
  local image device
  map_slow_image 300
  stall_a_read
  rbd resize --no-progress "$image" --size 32M
  wait_for is_frozen
  while is_draining; do stall_again_after_the_drain; done
  pgrep --parent "$(worker_pid)" --full Resize
  kill -KILL "$(supervisor_pid)" "$(worker_pid)"
  map_another_device 240
  if wait "$reader"; then false; fi
  nbd unmap "$image" --force
}
