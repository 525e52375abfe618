# shellcheck shell=bash
# Cases for a current kernel. `run` has the helpers. The first case finds the driver not loaded.

test_no_root_no_driver_and_no_cluster_are_explained() {
  # Ceph 20's libraries are out of other users' reach.
  install "$NBD_16" nbd
  refused "needs root" setpriv --reuid 65534 ./nbd map disk
  mount -t tmpfs none /usr/lib/modules
  refused "modprobe nbd" nbd map disk
  umount /usr/lib/modules
  CEPH_CONF=/dev/null refused "no Ceph cluster is configured" nbd map disk
  [[ -d /sys/module/nbd ]]
  refused "no such image" nbd map absent
  refused "rbd/absent is not mapped" nbd unmap absent
  refused "/dev/nbd7 is not mapped" nbd unmap /dev/nbd7
  [[ -z $(ls state) && -z $(nbd list-mapped) ]]
}

# We make and fill a file system, and krbd reads it.
krbd_reads_ours() {
  local type=$1 image=ours-$1-$# device used
  rbd create "$image" --size 400M "${@:2}"
  device=$(nbd map "rbd/$image")
  "mkfs.$type" -q "$device"
  mount "$device" mnt
  fill mnt 20M >sums
  sync -f mnt
  used=$(used_bytes "$image")
  fstrim mnt
  (($(used_bytes "$image") < used))
  umount mnt
  nbd unmap "$device"
  [[ -z $(ls state) && $(rbd status "$image") == "Watchers: none" ]]

  device=$(rbd device map -o noudev "$image")
  check_file_system "$type" "$device"
  verify "$device"
  rbd device unmap -o noudev "$device"
}

used_bytes() {
  rbd du "$1" --format json 2>/dev/null | sed 's/.*"used_size":\([0-9]*\).*/\1/'
}

we_read_krbds() {
  local type=$1 image=krbds-$1 device
  rbd create "$image" --size 400M "${@:2}"
  device=$(rbd device map -o noudev "$image")
  "mkfs.$type" -q "$device"
  mount "$device" mnt
  fill mnt >sums
  umount mnt
  rbd device unmap -o noudev "$device"

  device=$(nbd map "$image")
  check_file_system "$type" "$device"
  verify "$device"
  nbd unmap "$image"
}

test_krbd_reads_our_ext4() { krbd_reads_ours ext4; }
test_krbd_reads_our_xfs() { krbd_reads_ours xfs; }
thorough_krbd_reads_our_ext4_without_features() { krbd_reads_ours ext4 --rbd-default-features 0; }
test_we_read_krbds_ext4_without_features() { we_read_krbds ext4 --rbd-default-features 0; }
test_we_read_krbds_xfs() { we_read_krbds xfs; }

test_directory_store() {
  export NBD_STORE=$PWD/store
  nbd create disk --size 400M
  device=$(nbd map disk)
  mkfs.ext4 -q "$device"
  mount "$device" mnt
  fill mnt 48M >sums
  refused "has it mounted on $PWD/mnt" nbd unmap disk
  sync -f mnt
  fstrim mnt
  {
    umount --lazy mnt
    refused "process $BASHPID (bash) has it open" nbd unmap disk
  } 3<mnt/large
  nbd unmap disk
  (($(du -sm store | cut -f1) < 48))
  device=$(nbd map disk --read-only)
  [[ $(blockdev --getro "$device") == 1 ]]
  check_file_system ext4 "$device"
  verify "$device"
  nbd unmap disk
}

test_what_the_kernel_and_callers_see() {
  local key monitors queue=/sys/block/nbd5/queue
  key=$(ceph-authtool -p -n client.user "$(ceph-conf --lookup keyring)")
  monitors=$(ceph-conf --lookup mon_host)
  nbd create 'a<b' --size 64M
  # This returns only once nothing holds the pipe any more.
  [[ $(CEPH_CONF=/dev/null nbd map 'rbd/a<b' -m "$monitors" --key="$key" --device /dev/nbd5 2>&1) == /dev/nbd5 ]]
  refused "/dev/nbd5 is in use; see" nbd map 'a<b' --device /dev/nbd5
  [[ $(cat $queue/{logical_block_size,write_cache,fua}) == $'512\nwrite back\n1' ]]
  (($(<$queue/discard_max_bytes) > 0 && $(<$queue/write_zeroes_max_bytes) > 0))

  pid=$(</sys/block/nbd5/pid) cookie=$(</sys/block/nbd5/backend)
  [[ $(tr '\0' ' ' <"/proc/$pid/cmdline") == "nbd map rbd/a<b -m "* ]]
  [[ $(stat -c %a state) == 700 ]]
  if grep -raF "$key" state log /proc/{"$pid","$(worker_pid)"}/{cmdline,environ}; then false; fi
  [[ $(nbd list-mapped | tr -s ' ') == "id pool namespace image snap device cookie "$'\n'"$pid rbd a<b - /dev/nbd5 $cookie" ]]
  [[ $(nbd list-mapped --format json) == \
    '[{"id":'$pid',"pool":"rbd","namespace":"","image":"a<b","snap":"","device":"/dev/nbd5","cookie":"'$cookie'"}]' ]]
  [[ $(nbd list-mapped --format xml) == "<devices><device><id>$pid</id>"*"<image>a&lt;b</image><snap></snap>"* ]]

  rbd resize --no-progress 'a<b' --size 100M
  wait_for grep -qx 204800 /sys/block/nbd5/size
  head -c 1M /dev/urandom | dd of=/dev/nbd5 bs=1M seek=99 oflag=direct,dsync iflag=fullblock
  blkdiscard --zeroout --offset 99M --length 1M /dev/nbd5
  cmp -n 1M -i 99M:0 /dev/nbd5 /dev/zero
  nbd unmap 'a<b'
  [[ ! -e /sys/block/nbd5/pid && $(nbd list-mapped --format json) == "[]" ]]
}

test_unmap_keeps_a_device_that_cannot_be_drained() {
  export NBD_STORE=$PWD/mnt
  mount -t tmpfs -o size=1M none mnt
  nbd create disk --size 64M
  head -c 2M /dev/urandom >data
  device=$(nbd map disk)
  dd if=data of="$device" bs=1M oflag=direct
  refused "it holds 2 MiB of writes" nbd unmap disk
  mount -o remount,size=3M mnt
  nbd unmap disk
  cmp data mnt/rbd/disk/rbd_data.*

  device=$(nbd map disk)
  dd if=data of="$device" bs=1M seek=8 oflag=direct
  nbd unmap disk --force 2>&1 | grep "2097152 bytes of writes were lost"
  [[ -z $(ls state) ]]
}

test_unmap_does_not_hang_on_a_paused_cluster() {
  nbd create paused --size 64M
  device=$(nbd map paused)
  blkid -p "$device" || true
  ceph osd pause
  trap 'ceph osd unpause' EXIT
  # An idle client learns of it when it next confirms its lock.
  sleep 6
  dd if=/dev/urandom of="$device" bs=64K count=1 oflag=direct
  refused "did not take them within 1s" nbd unmap paused --drain-timeout 1
  nbd unmap paused --force --drain-timeout 1 2>&1 | grep "65536 bytes of writes were lost"
  ceph osd unpause
  trap - EXIT
}

test_a_slow_unmap_spares_the_next_mapping_of_its_device() {
  local device slow
  export NBD_STORE=$PWD/store
  nbd create disk --size 1M
  device=$(nbd map disk)
  # It stops between its look at the device and the disconnect, where it opens this file.
  mkfifo "$(echo state/mapping-*)/ending"
  nbd unmap "$device" &
  slow=$!
  wait_for grep -q 'wait_for_partner\|fifo_open' "/proc/$slow/wchan"
  mv state/mapping-*/ending ending
  nbd unmap "$device"
  refused "is in use" nbd map disk --device "$device"
  cat ending
  wait "$slow"
  nbd unmap "$(nbd map disk --device "$device")"
}

test_signals_and_a_dead_supervisor_lose_nothing() {
  export NBD_STORE=$PWD/store
  nbd create disk --size 64M
  for signal in TERM KILL; do
    head -c 1M /dev/urandom >data
    device=$(nbd map disk)
    dd if=data of="$device" bs=1M oflag=direct
    kill -$signal "$(<"/sys/block/${device#/dev/}/pid")"
    [[ $signal == KILL ]] || wait_for grep -q "stopped with everything stored" log
    nbd unmap disk
    cmp data store/rbd/disk/rbd_data.*
    [[ -z $(ls state) ]]
  done
}

test_a_full_state_folder_slows_writes_and_loses_none() {
  export NBD_STORE=$PWD/store
  nbd create disk --size 64M
  mkdir state
  mount -t tmpfs -o size=4K none state
  head -c 4K /dev/zero >state/filler
  refused "No space left on device; make room there" nbd map disk
  umount state
  for room in 64K 2M; do
    mount -t tmpfs -o size=$room none state
    head -c 4M /dev/urandom >data
    device=$(nbd map disk)
    dd if=data of="$device" bs=1M oflag=direct
    [[ $room == 2M ]] || nbd stats --interval 0 | grep "writethrough, since the state folder has no room"
    nbd unmap disk
    cmp data store/rbd/disk/rbd_data.*
    umount state
  done
  grep "no room for dirty pages" log
  grep "no room for more dirty pages" log
}

test_a_link_names_its_own_device_or_none() {
  export NBD_STORE=$PWD/store
  local link='/dev/nbd-rbd/pool/a "b"' first second
  nbd create 'pool/a "b"' --size 4M
  nbd create other --size 4M
  first=$(nbd map 'pool/a "b"' --read-only)
  second=$(nbd map 'pool/a "b"' --read-only)
  [[ $(realpath "$link") == "$first" && $(nbd udev "$first") == 'SYSTEMD_ALIAS=/dev/nbd-rbd/pool/a\ \"b\"' ]]
  [[ -z $(nbd udev "$second") ]]
  grep "$second gets no link: $first has" log
  nbd unmap "$second"
  nbd unmap "$link"
  [[ ! -e /dev/nbd-rbd/pool ]]
  refused "$link is not mapped" nbd unmap "$link"

  # One that is left behind must not lead to the device's next image.
  mkdir /dev/nbd-rbd/pool
  ln -s "$first" "$link"
  flock /dev/nbd-rbd nbd map other --device "$first"
  [[ ! -L $link && $(realpath /dev/nbd-rbd/rbd/other) == "$first" ]]
  ln -s "$first" /dev/nbd-rbd/rbd/stale
  refused "is not mapped" nbd unmap /dev/nbd-rbd/rbd/stale

  nbd create other --size 4M --store elsewhere
  nbd map other --store elsewhere 2>&1 | grep "stays with $first, which shows other data"
  nbd unmap other --store elsewhere
  nbd unmap other
}

test_stats_follows_a_mapping_through_its_workers() {
  export NBD_STORE=$PWD/store
  local device show=(nbd stats --interval 0 /dev/nbd-rbd/rbd/disk)
  nbd create disk --size 4M
  device=$(nbd map disk --cookie c)
  dd if=/dev/urandom of="$device" bs=4K count=7 oflag=direct
  kill -HUP "$(supervisor_pid)" "$(worker_pid)"
  nbd stats --format prometheus | grep -F "nbd_request_bytes_total{image=\"rbd/disk\",device=\"$device\",command=\"write\"} 28672"
  nbd restart disk
  kill -KILL "$(worker_pid)"
  wait_for grep -q '"unplanned": 1' state/*/restarts.json
  "${show[@]}" | grep "^restarts *1 planned, 1 unplanned"
  "${show[@]}" | grep "^rbd/disk on $device: serving"
  NBD_STATE_DIR=elsewhere refused "NBD_STATE_DIR" "${show[@]}"
  nbd detach disk
  "${show[@]}" | grep "^waiting *it has no server"
  nbd attach disk --device "$device" --cookie c
  [[ /dev/nbd-rbd/rbd/disk -ef $device ]]
  "${show[@]}" | grep "^restarts *2 planned, 1 unplanned"
  nbd unmap disk
}

test_without_a_log_file_lines_go_to_the_system_log() {
  export NBD_STORE=$PWD/store NBD_LOG_FILE=
  busybox syslogd -n -O "$PWD/system" &
  local syslogd=$!
  wait_for test -S /dev/log
  nbd create disk --size 4M
  nbd map disk
  kill -KILL "$(worker_pid)"
  wait_for grep -E "daemon.warn nbd\[[0-9]+\]: .*image=rbd/disk.* the worker has died" system
  nbd unmap disk
  kill $syslogd
}

test_bench_measures_the_device_and_spares_a_mounted_one() {
  local device quick=(--duration 0.2 --depth 2 --paths device)
  nbd create measured --size 16M
  refused "is not mapped" nbd bench measured "${quick[@]}"
  device=$(nbd map measured)
  mkfs.ext4 -q "$device"
  mount "$device" mnt
  refused "is mounted" nbd bench measured --pattern write --overwrite
  nbd bench measured "${quick[@]}" | grep -E '^device +[1-9]'
  nbd bench measured "${quick[@]}" --pattern mixed --size 4M | grep -E '^device +[1-9]'
  [[ $(nbd list-mapped | wc -l) == 2 && $(rbd ls) != *nbd-bench* ]]
  umount mnt
  e2fsck -fn "$device"
  nbd unmap measured
}

test_nbd_client_lists_a_pool_and_mounts_an_image_through_tls() {
  local new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes) role server
  "${new[@]}" -subj /CN=authority -keyout ca-key.pem -out ca-cert.pem
  for role in server client; do
    "${new[@]}" -subj /CN=localhost -CA ca-cert.pem -CAkey ca-key.pem -addext basicConstraints=CA:FALSE \
      -keyout $role-key.pem -out $role-cert.pem
  done
  rbd create for-nbd-client --size 64M
  modprobe nbd
  nbd serve --pool rbd --writable --tls-certificates . --socket tls &
  server=$!
  wait_for test -S tls
  nbd-client -u tls /dev/nbd9 -N for-nbd-client -cacertfile ca-cert.pem -certfile client-cert.pem -keyfile client-key.pem \
    -tlshostname localhost
  mkfs.ext4 -q /dev/nbd9
  mount /dev/nbd9 mnt
  fill mnt >sums
  umount mnt
  nbd-client -d /dev/nbd9
  kill $server && wait $server

  nbd serve --pool rbd --socket plain &
  server=$!
  wait_for test -S plain
  nbd-client -u plain -l | grep -x rbd/for-nbd-client
  nbd-client -u plain /dev/nbd10 -N rbd/for-nbd-client -connections 2
  [[ $(blockdev --getro /dev/nbd10) == 1 ]]
  verify /dev/nbd10
  nbd-client -d /dev/nbd10
  kill $server && wait $server
}
