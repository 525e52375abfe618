# shellcheck shell=bash
# Cases in which a mapping's processes are killed or replaced, in a guest with little memory. `run` has the helpers.

# shellcheck source=tests/guest/writing.sh
source "$GUEST_TESTS/writing.sh"

test_kills_on_a_paused_cluster_lose_nothing() {
  local features image device attach
  for features in exclusive-lock,object-map exclusive-lock,journaling,layering ''; do
    image=killed${#features}
    : >log
    nbd create "$image" --size 16M --object-size 1M --image-feature "$features"
    device=$(nbd map "$image" --cookie c)
    start_writer "$device"
    kill_worker_in_a_pause

    pause_under_writer
    kill_both
    nbd attach "$image" --device "$device" --cookie c &
    attach=$!
    sleep 1
    unpause
    wait "$attach"
    has_logged 2 "recovered .*B of writes"
    # A worker finds its image under any name, and librbd takes the inherited lock for a real one.
    rbd rename "$image" "$image-renamed"
    kill -KILL "$(worker_pid)"
    wait_for has_logged 4 "mapped on"
    writer_moves
    rbd snap create --no-progress "$image-renamed@after"
    rbd rename "$image-renamed" "$image"
    check_writer "$image"
  done
}

restart_under_a_mounted_file_system() {
  local device supervisor before image=upgraded-$1
  use_commit "$1"
  nbd create "$image" --size 100M --image-feature exclusive-lock,object-map,journaling
  mkdir bin
  cp "$(command -v nbd)" bin/
  device=$(bin/nbd map "$image" --exclusive "${commit_flags[@]}")
  supervisor=$(supervisor_pid)
  mkfs.ext4 -q "$device"
  mount "$device" mnt
  fill mnt >sums
  start_load
  rm bin/nbd
  ln -s "$(command -v nbd)" bin/nbd
  [[ $(readlink "/proc/$(worker_pid)/exe") == *deleted* ]]
  for _ in 1 2 3; do
    before=$(worker_pid)
    bin/nbd restart "$image"
    [[ $(worker_pid) != "$before" && /proc/$(worker_pid)/exe -ef bin/nbd && $(supervisor_pid) == "$supervisor" ]]
  done
  # The kernel has kept its socket, and the lock is still ours alone.
  if dmesg | tail -5 | grep reconnected; then false; fi
  refused "has the image exclusively" nbd map "$image" --exclusive

  stop_osds
  before=$(worker_pid)
  refused "the old worker goes on" nbd restart "$image" --drain-timeout 1
  continue_osds
  kill -KILL "$before"
  wait_for has_logged 5 "mapped on"
  [[ /proc/$(worker_pid)/exe -ef bin/nbd ]]
  stop_load
  commits_to "$1"
  umount mnt
  e2fsck -fn "$device"
  verify "$device"
  nbd unmap "$image"
  has_no_commit_log "$image"
}

test_restart_under_a_mounted_file_system() { restart_under_a_mounted_file_system local; }
thorough_restart_in_data_mode() { restart_under_a_mounted_file_system data; }
thorough_restart_in_journal_mode() { restart_under_a_mounted_file_system journal; }

test_nothing_is_replayed_over_another_node() {
  local blocklists device attach lock
  head -c 64K /dev/urandom >ours
  head -c 64K /dev/urandom >theirs
  for blocklists in true false; do
    nbd create "taken-$blocklists" --size 64K
    device=$(nbd map "taken-$blocklists" --cookie c --rbd_cache_max_dirty_age 600)
    attach=(nbd attach "taken-$blocklists" --device "$device" --cookie c)
    dd if=ours of="$device" bs=64K oflag=direct
    kill_both
    read -ra lock < <(rbd lock ls "taken-$blocklists" | tail -1)
    rbd lock rm "taken-$blocklists" "auto ${lock[2]}" "${lock[0]}" --rbd_blocklist_on_break_lock "$blocklists"
    other=$(nbd map "taken-$blocklists" --state-dir elsewhere)
    dd if=theirs of="$other" bs=64K oflag=direct
    nbd unmap "$other" --state-dir elsewhere
    refused "another client may have" "${attach[@]}"
    grep "its unstored writes are not replayed" refusal
    refused "cannot go on safely" "${attach[@]}"
    refused "not replayed" nbd restart "$device"
    if $blocklists; then
      nbd unmap "$device" --force 2>&1 | grep "65536 bytes of writes were lost"
    else
      "${attach[@]}" --force
      nbd unmap "$device"
    fi
    rbd export --no-progress "taken-$blocklists" - | cmp theirs
  done
}

test_a_fence_outlasts_the_worker() {
  local device
  nbd create fenced-for-good --size 1M
  device=$(nbd map fenced-for-good --cookie c)
  fence
  kill -KILL "$(worker_pid)"
  wait_for grep -q "the device fails until" log
  if dd if="$device" of=/dev/null bs=4K count=1 iflag=direct; then false; fi
  refused "blocklisted" nbd attach fenced-for-good --device "$device" --cookie c
  nbd unmap "$device"
}

test_state_that_cannot_be_trusted_fails_the_device() {
  local harm device supervisor why
  export NBD_STORE=$PWD/store
  nbd create disk --size 1M
  for harm in missing cut version page writer; do
    : >log
    # The store is full, so the write stays dirty.
    mount -t tmpfs -o size=4K none mnt
    cp -a store/rbd mnt/
    device=$(nbd map disk --store mnt --reattach-timeout 1 --cache-size 1M)
    yes precious | dd of="$device" bs=4K count=1 oflag=direct iflag=fullblock || true
    supervisor=$(supervisor_pid)
    kill -STOP "$supervisor"
    kill -KILL "$(worker_pid)"
    wait_for flock --nonblock state/*/worker true
    mount -o remount,size=1M mnt
    case $harm in
      missing) why="dirty: No such file" && rm state/*/dirty ;;
      cut) why="it is damaged" && truncate -s 0 state/*/dirty ;;
      version) why="it has version 9" && printf '\x09' | dd of="$(echo state/*/dirty)" bs=1 seek=8 conv=notrunc ;;
      page) why="fails its check" && LC_ALL=C sed -i '0,/precious/ s//worthles/' state/*/dirty ;;
      writer) why="another process has had the image" && nbd unmap "$(nbd map disk --store mnt --state-dir other)" --state-dir other ;;
    esac
    kill -CONT "$supervisor"
    wait_for grep -q "$why.*the device fails until" log
    if dd if="$device" of=/dev/null bs=4K count=1 iflag=direct; then false; fi
    if grep -ra precious mnt; then false; fi
    refused "unmap --force" nbd unmap "$device"
    nbd unmap "$device" --force 2>&1 | grep "lost"
    umount mnt
  done
}

test_a_crash_loop_ends_and_attach_goes_on() {
  local device count
  export NBD_STORE=$PWD/mnt
  mount -t tmpfs -o size=4K none mnt
  nbd create disk --size 1M
  device=$(nbd map disk --cookie c)
  nbd restart disk
  head -c 64K /dev/urandom >data
  dd if=data of="$device" bs=64K oflag=direct
  mount -o remount,size=1M mnt
  for count in {2..11}; do
    wait_for has_logged "$count" "mapped on"
    kill -ABRT "$(worker_pid)"
  done
  wait_for grep -q "10 have died in a row" log
  [[ -z $(nbd list-mapped) ]]
  nbd attach disk --device "$device" --cookie c
  dd if="$device" bs=64K count=1 iflag=direct | cmp data
  nbd unmap disk
}

thorough_buffered_writes_of_more_than_the_memory() {
  local device pid megabytes times=1.5
  [[ -z ${THOROUGH:-} ]] || times=3
  megabytes=$(awk -v times=$times '/MemTotal/ {print int($2 * times / 1024)}' /proc/meminfo)
  nbd create large --size $((megabytes + 200))M
  # Dirty pages could then take all memory, and only we can clean them.
  echo 90 >/proc/sys/vm/dirty_ratio
  echo 80 >/proc/sys/vm/dirty_background_ratio
  device=$(nbd map large)
  for pid in $(supervisor_pid) $(worker_pid); do
    # PF_MEMALLOC_NOIO and PF_LOCAL_THROTTLE.
    ((($(cut -d" " -f9 "/proc/$pid/stat") >> 19 & 3) == 3 && $(<"/proc/$pid/oom_score_adj") == -999))
  done
  mkfs.ext4 -q -E nodiscard "$device"
  mount "$device" mnt
  dd if=/dev/zero of=mnt/large bs=1M count="$megabytes"
  umount mnt
  e2fsck -fn "$device"
  nbd unmap large
  [[ $(<"/sys/block/${device#/dev/}/bdi/strict_limit") == 0 ]]
  has_logged 1 "mapped on"
  if grep "has died" log || dmesg | grep -i "out of memory"; then false; fi
}

test_the_socket_does_not_use_up_the_kernels_reserve() {
  local device writer boost=/proc/sys/vm/watermark_boost_factor usual
  export NBD_STORE=$PWD/store
  nbd create disk --size 300M
  device=$(nbd map disk --cache-size 1M)
  # What is read from an open device leaves little free but the reserve, and a real-time writer keeps kswapd from helping.
  usual=$(<$boost)
  echo 0 >$boost
  {
    cat >/dev/null
    kill -STOP "$(worker_pid)"
    chrt --fifo 1 dd if=/dev/zero of="$device" bs=16M count=1 oflag=direct &
    writer=$!
    sleep 3
    kill -CONT "$(worker_pid)"
    if dmesg | grep "failed (result -105)"; then false; fi
    wait "$writer"
  } <"$device"
  echo "$usual" >$boost
  nbd unmap disk
}

test_a_broken_socket_is_replaced() {
  local device count
  nbd create cut-off --size 16M --object-size 1M
  device=$(nbd map cut-off --exclusive)
  start_writer "$device"
  for count in 2 3; do
    "$GUEST_TESTS/cut" "$(supervisor_pid)" "$(worker_pid)"
    wait_for has_logged "$count" "mapped on"
    writer_moves
  done
  has_logged 2 "socket to the kernel has broken"
  refused "has the image exclusively" nbd map cut-off --exclusive
  nbd stats cut-off --format prometheus | grep 'restarts.*unplanned.* 2$'
  check_writer cut-off

  # Another program's disconnect stands, though the device is open.
  device=$(nbd map cut-off)
  {
    /usr/bin/python3 -c 'import fcntl; NBD_DISCONNECT = 0xab08; fcntl.ioctl(0, NBD_DISCONNECT)'
    wait_for has_logged 1 "stopped with everything stored"
  } <"$device"
  nbd unmap "$device"

  device=$(nbd map cut-off --io-timeout 60)
  "$GUEST_TESTS/cut" "$(supervisor_pid)" "$(worker_pid)"
  wait_for has_logged 2 "stopped with everything stored"
  nbd unmap "$device"
  if has_logged 3 "starting another"; then false; fi
}
