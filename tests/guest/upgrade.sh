# shellcheck shell=bash
# Cases in which we take over a mapping that release b501713 has made. $NBD_OLD is its binary, and `run` has the helpers.

# shellcheck source=tests/guest/encryption.sh
source "$GUEST_TESTS/encryption.sh"

# It loads librados 16.
old() { CEPH_ARGS=$LEGACY_ARGS "$NBD_OLD" "$@"; }

map_with_the_old_release() {
  rbd create "$1" --size 1M
  rbd config image set "$1" rbd_cache_max_dirty_age 600
  old map "$1" --cookie c "${@:2}"
}

is_stored() { rbd export --no-progress "$1" - | cmp -n 64K data; }

# Writes new data, which only the cache has afterwards.
#   make_dirty IMAGE DEVICE
make_dirty() {
  head -c 64K /dev/urandom >data
  dd if=data of="$2" bs=64K oflag=direct
  if is_stored "$1"; then false; fi
}

is_served_by_us() { [[ /proc/$(worker_pid)/exe -ef $(command -v nbd) ]]; }

test_restart_takes_over_from_the_old_release() {
  local flags image device
  for flags in --quiesce --exclusive; do
    image=restarted$flags
    : >log
    device=$(map_with_the_old_release "$image" "$flags")
    make_dirty "$image" "$device"
    nbd restart "$device"
    is_served_by_us
    is_stored "$image"
    # The old supervisor replaces our worker, and later has it hand over.
    [[ /proc/$(supervisor_pid)/exe -ef $NBD_OLD ]]
    make_dirty "$image" "$device"
    kill -KILL "$(worker_pid)"
    wait_for has_logged 3 "mapped on"
    has_logged 1 "recovered 64 KiB of writes"
    is_stored "$image"
    make_dirty "$image" "$device"
    nbd restart "$device"
    dd if="$device" bs=64K count=1 iflag=direct | cmp data
    nbd unmap "$device"
    is_stored "$image"
    [[ -z $(ls state) && $(rbd status "$image") == "Watchers: none" ]]
  done
}

test_attach_recovers_the_writes_of_the_old_release() {
  local device
  device=$(map_with_the_old_release attached --reattach-timeout 300)
  make_dirty attached "$device"
  kill_both
  nbd attach attached --device "$device" --cookie c
  is_served_by_us
  has_logged 1 "recovered 64 KiB of writes"
  dd if="$device" bs=64K count=1 iflag=direct | cmp data
  nbd unmap "$device"
  is_stored attached
}

test_the_old_release_hands_over_one_key_and_refuses_several() {
  local device flags=(--cookie c --rbd_cache_max_dirty_age=600) keys=(--encryption-passphrase-file own "${UNLOCK[@]}")
  make_chain
  rbd clone --rbd-default-clone-format 2 parent@base same-key
  device=$(old map same-key "${UNLOCK[@]}")
  nbd restart "$device"
  is_served_by_us
  dd if="$device" bs=1M count=4 iflag=direct | cmp model
  nbd unmap "$device"

  device=$(CEPH_ARGS=$LEGACY_ARGS nbd map clone --cache writeback "${flags[@]}" "${keys[@]}")
  refused "the old worker goes on" old restart "$device"
  touch_object "$device" 1
  kill_both
  refused "it has format 2" old attach clone --device "$device" --cookie c --encryption-passphrase-file own
  nbd attach clone --device "$device" "${flags[@]}" "${keys[@]}"
  has_logged 1 "recovered .*B of writes"
  dd if="$device" bs=1M count=4 iflag=direct | cmp model
  nbd unmap "$device"
}
