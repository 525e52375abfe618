# shellcheck shell=bash
# Cases in which a new worker must prove that the image is still the device's. `run` has the helpers.

# shellcheck source=tests/guest/writing.sh
source "$GUEST_TESTS/writing.sh"

is_unwatched() { rbd status "$1" | grep -q "Watchers: none" || { sleep 2 && false; }; }

# As ceph-csi's plugin dies, and its healer repeats the staging.
test_the_healer_attaches_after_the_watch_has_expired() {
  local features image device
  local options=(--try-netlink --reattach-timeout=300 --io-timeout=0 --cookie=volume)
  for features in layering layering,exclusive-lock; do
    image=healed${#features}
    nbd create "$image" --size 16M --object-size 1M --image-feature "$features"
    device=$(nbd map "$image" "${options[@]}")
    start_writer "$device"
    pause_under_writer
    kill_both
    unpause
    [[ $(nbd list-mapped --format=json) == "[]" ]]
    wait_for is_unwatched "$image"
    nbd attach "$image" --device "$device" "${options[@]}"
    writer_moves
    check_writer "$image"
  done
}

test_a_new_worker_with_nothing_to_replay_still_needs_its_proof() {
  local device supervisor lock other
  nbd create robbed --size 1M
  device=$(nbd map robbed --cookie c)
  kill_both
  # As after the blocklist entry has expired.
  read -ra lock < <(rbd lock ls robbed | tail -1)
  rbd lock rm robbed "auto ${lock[2]}" "${lock[0]}" --rbd_blocklist_on_break_lock false
  refused "lock was taken" nbd attach robbed --device "$device" --cookie c
  nbd unmap "$device" --force

  nbd create moved --size 1M --image-feature layering
  device=$(nbd map moved --reattach-timeout 300)
  supervisor=$(supervisor_pid)
  kill -STOP "$supervisor"
  kill -KILL "$(worker_pid)"
  wait_for is_unwatched moved
  other=$(nbd map moved --state-dir elsewhere)
  kill -CONT "$supervisor"
  wait_for grep -q "has the image open.*the device fails until" log
  if dd if=/dev/zero of="$device" bs=4K count=1 oflag=direct; then false; fi
  nbd unmap "$device" --force
  nbd unmap "$other" --state-dir elsewhere
}

test_an_exclusive_lock_is_never_free_during_a_restart() {
  local device other
  nbd create kept --size 1M
  device=$(nbd map kept --exclusive --cookie c)
  # With a hook, it takes a lock as soon as it hears that it is free.
  other=$(nbd map kept --state-dir elsewhere --log-file others --quiesce --quiesce-hook /bin/true)
  for _ in 1 2 3; do
    nbd restart "$device"
    if dd if=/dev/zero of="$other" bs=4K count=1 oflag=direct; then false; fi
    dd if=/dev/zero of="$device" bs=4K count=1 oflag=direct conv=fsync
  done
  grep "mapped on" others
  if grep "acquired the image's lock" others; then false; fi
  rbd snap create --no-progress kept@taken
  nbd unmap "$other" --state-dir elsewhere
  # It stays exclusive after an `attach` that does not say so.
  nbd detach "$device"
  nbd attach kept --device "$device" --cookie c
  nbd stats --interval 0 | grep -E "^lock +exclusive"
  nbd unmap "$device"
}

test_users_with_few_rights() {
  local device key owner
  nbd create modest --size 1M
  key=$(ceph auth get-or-create-key client.modest mon "allow r" osd "profile rbd")
  device=$(nbd map modest --id modest --key "$key" --cookie c 2>warnings)
  grep "may not blocklist" warnings
  dd if=/dev/urandom of=data bs=4K count=1
  dd if=data of="$device" oflag=direct bs=4K conv=fsync
  owner=$(rbd lock ls modest)
  kill_both
  # A takeover that fails leaves the lock where it was.
  refused "cannot blocklist" nbd attach modest --device "$device" --cookie c --id modest --key "$key"
  [[ $(rbd lock ls modest) == "$owner" ]]
  nbd attach modest --device "$device" --cookie c 2>warnings
  if grep blocklist warnings; then false; fi
  rbd snap create --no-progress modest@s
  nbd unmap "$device"

  key=$(ceph auth get-or-create-key client.reader mon "profile rbd" osd "profile rbd-read-only")
  device=$(nbd map modest@s --id reader --key "$key")
  kill -KILL "$(worker_pid)"
  dd if="$device" bs=4K count=1 iflag=direct | cmp data
  nbd unmap "$device"
}

test_map_says_why_it_waits() {
  local map
  nbd create awaited --size 1M
  ceph osd pause
  trap 'ceph osd unpause' EXIT
  nbd map awaited --connect-timeout 300 >device 2>warnings &
  map=$!
  wait_for grep "nbd: I/O is waiting: the OSDs do not answer" warnings
  ceph osd unpause
  trap - EXIT
  wait "$map"
  nbd unmap "$(<device)"
}
