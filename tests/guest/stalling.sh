# shellcheck shell=bash
# Helpers for the cases that resize a device while a request is stalled.

# shellcheck source=tests/guest/writing.sh
source "$GUEST_TESTS/writing.sh"

has_blocks() { [[ $(<"/sys/block/${1#/dev/}/size") == "$2" ]]; }

# Maps an image whose reads can be held up.
#   map_slow_image REATTACH-TIMEOUT
map_slow_image() {
  image=slow$BOOT$RANDOM
  nbd create "$image" --size 16M --image-feature layering
  nbd create other --size 1M --store store
  device=$(nbd map "$image" --reattach-timeout "$1")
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

kill_in_a_stalled_resize() {
  local image device reader
  map_slow_image 30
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
  wait_for grep -qx 2000 "/sys/block/${device#/dev/}/queue/io_timeout"
  nbd unmap "$image"
}

# The process in which the worker waits for the device.
task_pid() { pgrep --parent "$(worker_pid)" --full device-task; }

# Lets the drain that is waiting end, but has its process learn of that only when another read is stalled.
stall_again_after_the_drain() {
  local task
  task=$(task_pid)
  kill -STOP "$task"
  end_stall
  wait "$reader"
  stall_a_read
  kill -CONT "$task"
  nap 1
  wait_for is_frozen
}

# A drain is a write to sysfs, and the resize itself is a netlink message.
is_draining() { [[ $(<"/proc/$(task_pid)/syscall") == "1 "* ]]; }
