# shellcheck shell=bash
# Cases for `nbd daemon` and its shim, which is $SHIM. `run` has the helpers.
# shellcheck disable=SC2016 # `wait_for eval` expands its text anew each time

# shellcheck source=tests/guest/encryption.sh
source "$GUEST_TESTS/encryption.sh"
# shellcheck source=tests/guest/metrics.sh
source "$GUEST_TESTS/metrics.sh"

# It has none of our variables, so whatever its mappings know has come from their callers.
start_daemon() {
  # An earlier case may have left its own.
  [[ ! -e /run/daemon.pid ]] || kill "$(</run/daemon.pid)" || true
  env -i PATH="$PATH" nbd daemon --state-dir "$NBD_STATE_DIR" --listen "$GUEST_ADDRESS:9809" "$@" 2>daemon-log &
  daemon=$!
  echo "$daemon" >/run/daemon.pid
  trap 'cat log daemon-log >&9' ERR
  wait_for grep -q "serving /metrics" daemon-log
}

stop_daemon() {
  rm -f /run/daemon.pid
  kill "-$1" "$daemon"
  wait "$daemon" || [[ $1 == KILL ]]
  cat daemon-log
}

parent_of() { awk '/^PPid/ {print $2}' "/proc/$1/status"; }
saved_requests() { grep -c ' rados-nbd:mapping-' /proc/keys || true; }

# Writes new data, which only the cache has afterwards if the image's rbd_cache_max_dirty_age is long.
make_dirty() {
  head -c 64K /dev/urandom >data
  dd if=data of="$1" bs=64K oflag=direct
  [[ $(metric cache_dirty_bytes) == 65536 ]]
}

test_the_daemon_resumes_a_mapping_without_its_callers_files() {
  local device worker
  nbd create resumed --size 16M --object-size 1M
  start_daemon
  refused "another daemon is running" nbd daemon
  refused "expected an address such as" nbd daemon --listen 9809
  refused "is not between 2 MiB and" nbd daemon --memory-budget 512
  refused "does not log in" nbd daemon --id user
  refused "NBD_ variables is wrong: invalid value" env NBD_CACHE_SIZE=lots nbd daemon
  # A port that is taken ends no daemon.
  nbd daemon --state-dir other --listen "$GUEST_ADDRESS:9809" 2>other-log &
  wait_for grep "cannot serve metrics on .*already in use" other-log
  kill $!
  wait $!
  refused "Permission denied" setpriv --reuid 1 env NBD_STATE_DIR="$NBD_STATE_DIR" /proc/self/fd/3 list-mapped 3<"$SHIM"
  printf '[global]\nmon host = %s\nkeyring = %s\n' "$(monitors)" "$PWD/\$name.keyring" >ceph.conf
  printf '[client.other]\nkey = AAAA\n[client.user]\n\tkey = %s\n\tcaps mon = "profile rbd"\n' "$(user_key)" >client.user.keyring
  device=$(CEPH_CONF=ceph.conf nbd map resumed)
  rm ceph.conf client.user.keyring
  [[ $(parent_of "$(supervisor_pid)") == "$daemon" && $(saved_requests) == 1 ]]
  if grep -qrsaF "$(user_key)" state log daemon-log /proc/[0-9]*/{cmdline,environ}; then false; fi
  [[ $(remembers "$(user_key)" "$daemon") == no ]]

  start_writer "$device"
  worker=$(worker_pid)
  stop_daemon KILL
  writer_moves
  start_daemon
  [[ $(worker_pid) == "$worker" && $(metric 'restarts_total.*unplanned') == 0 ]]

  # As a container ends, with writes that the cluster lacks and requests in flight.
  pause_under_writer
  stop_daemon KILL
  kill_both
  start_daemon
  nbd list-mapped | grep " $device"
  unpause
  wait_for has_logged 1 "recovered .*B of writes"
  writer_moves
  [[ $(metric 'restarts_total.*unplanned') == 1 && $(metric supervised) == 1 && $(metric in_use) == 1 ]]

  # Nothing proves that the image has stayed ours after a `detach`, so that is left to `attach`.
  nbd detach "$device"
  sleep 3
  [[ $(metric up) == 0 && -z $(nbd list-mapped) ]]
  nbd attach resumed --device "$device" --cookie "$(<"/sys/block/${device#/dev/}/backend")"
  kill_both
  writer_moves
  check_writer resumed
  [[ $(ls state) == $'daemon\ndaemon.lock' ]]
  wait_for eval '[[ $(saved_requests) == 0 ]]'
  stop_daemon TERM
  # Without a daemon, `map` does the work itself.
  nbd unmap "$(nbd map resumed)"
}

# In a root that has nothing but the shim, the socket and the caller's files.
shim() { env -i "${variables[@]}" /usr/sbin/chroot container /rbd-nbd "$@"; }

test_the_shim_needs_no_library_and_reads_the_callers_files() {
  local device early variables=(NBD_DAEMON_TIMEOUT=0) line=(--id user -m "$(monitors)" --cookie=volume --keyfile=/key)
  format shimmed --type luks2
  rbd config image set shimmed rbd_cache_max_dirty_age 600
  mount --mkdir --bind state container/run/nbd
  cp "$SHIM" container/rbd-nbd
  mkdir -p container/etc/ceph
  shim --help 2>errors | grep -e --cookie
  [[ ! -s errors ]]
  refused "rbd-nbd: cannot reach \`nbd daemon\` in /run/nbd" shim unmap rbd/shimmed

  variables=(NBD_CACHE_SIZE=5M)
  shim list-mapped --format=json >list &
  early=$!
  start_daemon --container
  wait "$early"
  [[ $(<list) == "[]" ]]
  refused "rbd-nbd: cannot read the key file /key: No such file" shim "${line[@]}" map shimmed
  refused "use --keyfile" shim map shimmed --io-timeout=0,key=AAAA
  refused "leave out -f" shim map shimmed -f
  refused "run others where the daemon is" shim rm shimmed
  refused "rbd-nbd: rbd/shimmed is not mapped" shim unmap shimmed
  refused "no key for client.user" shim map shimmed --id user -m "$(monitors)" --connect-timeout 1
  user_key >container/key
  printf '[global]\nrbd_default_pool = absent' >container/etc/ceph/ceph.conf
  refused "Ceph cannot parse /etc/ceph/ceph.conf" shim "${line[@]}" map shimmed
  echo >>container/etc/ceph/ceph.conf
  refused 'no pool named "absent"' shim "${line[@]}" map shimmed

  mv passphrase container
  device=$(shim "${line[@]}" map rbd/shimmed --encryption-passphrase-file /passphrase)
  mv container/{key,passphrase} .
  [[ $(shim list-mapped --format=json) == *"\"device\":\"$device\",\"cookie\":\"volume\"}]" ]]
  refused "rbd-nbd: $device has process $(supervisor_pid) connected" \
    shim attach rbd/shimmed --device "$device" --cookie=volume
  wait_for metric_is cache_size_bytes 5242880
  make_dirty "$device"
  kill_both
  dd if="$device" bs=64K count=1 iflag=direct | cmp data
  grep "recovered 64 KiB of writes" daemon-log

  # The end of its container leaves nothing dirty, and the lock as the next worker's proof.
  make_dirty "$device"
  stop_daemon TERM
  nbd stats --interval 0 >statistics
  grep -E "^dirty +0 B" statistics
  grep -E "^cache +writethrough" statistics
  kill_both
  [[ $(rbd lock ls shimmed) == *auto* ]]
  start_daemon --container
  dd if="$device" bs=64K count=1 iflag=direct | cmp data

  # As ceph-csi's healer does for a device that the daemon does not resume.
  shim detach "$device"
  mv key passphrase container
  [[ $(shim "${line[@]}" attach rbd/shimmed --device "$device" --encryption-passphrase-file /passphrase) == "$device" ]]
  dd if="$device" bs=64K count=1 iflag=direct | cmp data
  shim unmap rbd/shimmed
  umount container/run/nbd
}

test_metrics_name_the_volume_and_show_what_is_wrong() {
  local device name='persistentvolume="pvc-1",persistentvolumeclaim="data \"a\"",namespace="shop"'
  nbd create watched --size 8M
  rbd image-meta set watched csi.storage.k8s.io/pv/name pvc-1
  rbd image-meta set watched csi.storage.k8s.io/pvc/name 'data "a"'
  rbd image-meta set watched csi.storage.k8s.io/pvc/namespace shop
  rbd config image set watched rbd_cache_max_dirty_age 600
  unshare --net sh -c 'busybox ip link set lo up && exec nbd daemon' 2>daemon-log &
  daemon=$!
  wait_for grep -qF "on http://127.0.0.1:9809" daemon-log
  kill "$daemon"
  wait "$daemon"
  start_daemon
  [[ $(scrape /healthz) == ok ]]
  device=$(nbd map watched)
  wait_for eval 'scrape | grep -F "nbd_up{image=\"rbd/watched\",device=\"$device\",$name} 1"'
  scrape >"$OUT/metrics"
  on-host sh -c '"$0" check metrics <"$1"' "$GUEST_TESTS/../../scripts/promtool" "$OUT/metrics"
  [[ $(health) == "failed=0 fenced=0 in_use=0 supervised=1 up=1" ]]
  mount --bind "$device" "$(mktemp -p .)"
  [[ $(metric in_use) == 1 ]]
  umount tmp.*

  kill -KILL "$(supervisor_pid)"
  wait_for metric_is supervised 0
  [[ $(health) == "failed=0 fenced=0 in_use=0 supervised=0 up=1" ]]
  nbd stats --interval 0 | grep -E "^supervisor +gone"
  refused "1 of the devices could not" nbd restart --all

  # Another client takes the image while the daemon is away.
  make_dirty "$device"
  stop_daemon KILL
  kill -KILL "$(worker_pid)"
  fence
  start_daemon
  wait_for eval '[[ $(health) == "failed=1 fenced=1 in_use=0 supervised=0 up=0" ]]'
  scrape | grep -F "nbd_fenced{image=\"rbd/watched\",device=\"$device\",$name} 1"
  if dd if="$device" bs=4K count=1 iflag=direct of=/dev/null; then false; fi
  rbd export --no-progress watched - | cmp -n 8M /dev/zero
  [[ $(grep -c resuming daemon-log) == 1 ]]
  nbd unmap --force "$device"
}

is_unwatched() { [[ $(rbd status "$1") != *"$2"* ]] || { sleep 2 && false; }; }
address_of() { sed -n 's/.*"address": "\(.*\)"/\1/p' "$(dirname "$(grep -l "\"$1\"" state/*/mapping.json)")/lineage.json"; }
can_write() { dd if=/dev/zero of="/dev/nbd$1" bs=4K count=1 oflag=direct; }

# Their watches expire while the daemon is away. The last three are used elsewhere meanwhile.
test_an_image_without_a_lock_is_resumed_late_only_if_nobody_has_used_it() {
  local images=(away-{untouched,shared,moved,locked,vouched}) number pids addresses=()
  start_daemon --container
  for number in {0..4}; do nbd create "${images[number]}" --size 1M --image-feature layering; done
  nbd map away-shared --state-dir elsewhere --device /dev/nbd9
  for number in {0..3}; do nbd map "${images[number]}" --device "/dev/nbd$number"; done
  nbd map away-vouched --device /dev/nbd4 --cache writeback --rbd_cache_max_dirty_age=600
  can_write 4
  for number in {0..4}; do addresses+=("$(address_of "${images[number]}")"); done
  wait_for eval '[[ $(grep -l "\"modified\": [1-9]" state/*/seen.json | wc -l) == 5 ]]'
  stop_daemon KILL
  mapfile -t pids < <(supervisor_pid && worker_pid)
  kill -STOP "${pids[@]}"
  kill -KILL "${pids[@]}"
  for number in {0..4}; do wait_for is_unwatched "${images[number]}" "${addresses[number]}"; done
  rbd feature enable away-locked exclusive-lock
  for number in 2 3 4; do
    rbd bench --io-type write --io-size 4K --io-total 4K "${images[number]}"
    rbd export --no-progress "${images[number]}" - >"model$number"
  done

  start_daemon --container
  can_write 0
  can_write 1
  for number in 2 3 4; do
    if can_write "$number"; then false; fi
    wait_for metric_is "fenced.*${images[number]}" 1
    rbd export --no-progress "${images[number]}" - | cmp "model$number"
  done
  for number in {0..4}; do nbd unmap --force "/dev/nbd$number"; done
  nbd unmap away-shared --state-dir elsewhere
}

test_writes_are_stored_even_if_the_device_has_stopped_waiting() {
  local device
  nbd create overdue --size 1M
  start_daemon --container
  device=$(nbd map overdue --reattach-timeout 1 --rbd_cache_max_dirty_age=600)
  make_dirty "$device"
  stop_daemon KILL
  kill_both
  if dd if="$device" of=/dev/null bs=4K count=1 iflag=direct; then false; fi
  start_daemon --container
  wait_for has_logged 1 "recovered 64 KiB of writes"
  rbd export --no-progress overdue - >exported
  cmp -n 64K data exported
  dd if="$device" bs=64K count=1 iflag=direct | cmp data
  nbd unmap "$device"
}

# The caller's address of the monitor has gone by the time that a new worker needs one.
test_a_new_worker_finds_the_monitors_that_the_last_one_knew() {
  local device monitor
  nbd create roaming --size 1M
  monitor=$(sed -n 's/^mon host = .*v2:\([^,]*\),.*/\1/p' "$CEPH_CONF")
  echo "${monitor%:*} old-monitor" >>/etc/hosts
  start_daemon
  device=$(nbd map roaming -m "old-monitor:${monitor#*:}")
  wait_for grep -rF --include seen.json "$monitor" state
  sed -i "s/.* old-monitor/$GUEST_ADDRESS old-monitor/" /etc/hosts
  kill_both
  dd if=/dev/zero of="$device" bs=4K count=1 oflag=direct conv=fsync
  nbd restart "$device"
  nbd unmap "$device"
}

read_all() { dd if="$1" of=/dev/null bs=128K iflag=direct status=none; }
cache_sizes() { scrape | awk '/^nbd_cache_size_bytes/ {printf "%s ", $2 / 1048576}'; }

# Reads the device, and checks that the shares of the two caches keep within the sum.
#   has_shares_after_reading DEVICE SHARES SUM
has_shares_after_reading() {
  local sizes
  read_all "$1"
  read -ra sizes < <(cache_sizes && echo)
  ((sizes[0] + sizes[1] <= $3)) || touch exceeded
  [[ ${sizes[*]} == "$2" ]]
}

test_the_budget_goes_to_the_busy_cache_and_one_command_upgrades_all() {
  local first second pid
  export NBD_STORE=$PWD/store
  nbd create first --size 24M
  nbd create second --size 24M
  start_daemon --memory-budget 26M
  first=$(nbd map first) second=$(nbd map second)
  # A new cache has its 2 MiB at once, before the other has made room for that.
  wait_for has_shares_after_reading "$first" "24 2" 28
  wait_for has_shares_after_reading "$second" "2 24" 26
  [[ ! -e exceeded && $(metric memory_budget_bytes) == $((26 << 20)) ]]
  (($(metric 'cache_clean_bytes.*first') < 2 << 20))

  head -c 64K /dev/urandom >data
  dd if=data of="$first" bs=64K oflag=direct
  cp "$(command -v nbd)" new-nbd
  ./new-nbd restart --all
  for pid in $(worker_pid); do [[ /proc/$pid/exe -ef new-nbd ]]; done
  [[ $(worker_pid | wc -l) == 2 ]]
  dd if="$first" bs=64K count=1 iflag=direct | cmp data
  nbd unmap first
  nbd unmap second
}

test_map_and_stats_name_the_command_that_turns_the_cache_on() {
  local device command="rbd feature enable 'rbd/no lock' exclusive-lock"
  nbd create "no lock" --size 1M --image-feature layering
  nbd unmap "$(nbd map "no lock" --read-only 2>warnings)"
  [[ ! -s warnings ]]
  device=$(nbd map "no lock" 2>warnings)
  grep -F "\`$command\`" warnings
  nbd stats --interval 0 | grep -F "\`$command\`"
  eval "$command"
  dd if=/dev/zero of="$device" bs=4K count=1 oflag=direct
  wait_for eval 'nbd stats --interval 0 >statistics && grep -E "^cache +writeback" statistics'
  if grep advice statistics; then false; fi
  nbd unmap "$device"
}
