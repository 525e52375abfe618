# shellcheck shell=bash
# Cases for rbd-nbd's callers, with nbd installed in its place. `run` has the helpers.
# The first case finds the driver not loaded.

# Ceph 20's programs are behind scripts that name them last. `rbd` runs the rbd-nbd beside itself.
mkdir /run/stock /run/stock-16
installed=$(sed -n 's/.* exec \(.*\) "$@"/\1/p' "$(command -v rbd-nbd)")
cp "$installed" /run/stock/
cp /usr/bin/rbd-nbd /run/stock-16/
for place in "$installed" "$(command -v rbd-nbd)" /usr/bin/rbd-nbd; do ln -sf "$(command -v nbd)" "$place"; done
stock() { /run/stock/rbd-nbd "$@"; }
# This one sets devices up by ioctl.
stock_16() { CEPH_ARGS=$LEGACY_ARGS /run/stock-16/rbd-nbd "$@"; }

# As a caller's container or unit runs it: no ceph.conf, and none of our variables.
bare() { env -i PATH="$PATH" "$@"; }

# Kills every process that serves a device, as the end of a container does, and takes their state along.
end_container() {
  local pids
  mapfile -t pids < <(sed -n 's/.*"\(holder\|worker\)_pid": \([0-9]*\).*/\2/p' "$1"/*/mapping.json)
  kill -STOP "${pids[@]}"
  kill -KILL "${pids[@]}"
  for pid in "${pids[@]}"; do wait_for have_ended "$pid"; done
  rm -r "$1"
}

test_twenty_maps_at_once() {
  local number
  export NBD_STORE=$PWD/store
  nbd create twenty --size 1M
  rbd-nbd unmap "$(rbd-nbd map twenty --nbds_max 0 --max_part 0)"
  [[ $(cat /sys/module/nbd/parameters/{nbds_max,max_part}) == $'16\n31' ]]
  wait_for modprobe --remove nbd
  rbd-nbd unmap "$(rbd-nbd map twenty --nbds_max 4)"
  [[ $(cat /sys/module/nbd/parameters/{nbds_max,max_part}) == $'4\n255' ]]
  for number in {1..20}; do rbd-nbd map twenty --read-only >"device$number" & done
  wait
  [[ $(sort -u device* | grep -c '^/dev/nbd[0-9]*$') == 20 ]]
  [[ $(rbd-nbd list-mapped | awk '/twenty/ {print $5}' | sort) == $(sort device*) ]]
  refused "name one of them" rbd-nbd unmap twenty
  cmp -n 1M /dev/nbd19 /dev/zero
  refused "the kubelet sees only the first 4" rbd-nbd map twenty --id user -m "$(monitors)" --read-only
  rbd-nbd unmap /dev/nbd3
  [[ $(rbd-nbd map twenty --id user -m "$(monitors)" --read-only) == /dev/nbd3 ]]
  for number in {1..20}; do rbd-nbd unmap twenty --device "$(<"device$number")" & done
  wait
  [[ -z $(rbd-nbd list-mapped) && -z $(ls state) ]]
  rbd-nbd map twenty --max-part=3 --timeout 9 >device 2>warnings
  grep "rbd-nbd: ignoring --nbds_max and --max_part" warnings
  grep "rbd-nbd: --timeout is deprecated" warnings
  [[ $(<device) == /dev/nbd0 && $(</sys/block/nbd0/queue/io_timeout) == 9000 ]]
  rbd-nbd unmap /dev/nbd0
  # rbd-nbd would quit at the first WRITE_ZEROES that the kernel sent it.
  [[ $(</sys/block/nbd0/queue/write_zeroes_max_bytes) == 0 ]]
}

# The in-tree plugin ignores what `map` prints, and looks for a process.
kubelet_finds() {
  local number words
  for ((number = 0; number < $(</sys/module/nbd/parameters/nbds_max); number++)); do
    [[ -e /sys/block/nbd$number/pid ]] || continue
    mapfile -d '' words <"/proc/$(<"/sys/block/nbd$number/pid")/cmdline" || continue
    if [[ ${words[0]-} == rbd-nbd && ${words[1]} == map && ${words[2]} == "$1" && -e /dev/nbd$number ]]; then
      echo "/dev/nbd$number"
    fi
  done
}

is_unknown() { [[ $(bare nbd detach "$1" 2>&1) == *"is not mapped; see"* ]]; }

test_the_kubelet() {
  local image=rbd/kubelet$BOOT key device pod warning helper other
  key=$(user_key)
  nbd create "$image" --size 64M --image-feature ''
  [[ ! -e /etc/ceph/ceph.conf ]]
  modprobe nbd
  bare rbd-nbd --version
  # A substitution returns only once nothing holds its pipe any more.
  : "$(bare rbd-nbd map "$image" --id user -m "$(monitors)" --key="$key" 2>&1)"
  device=$(kubelet_finds "$image")
  [[ $(blockdev --getsize64 "$device") == 67108864 ]]
  if grep -raF "$key" /run/nbd /proc/[0-9]*/cmdline; then false; fi
  rbd status "$image" | grep watcher=
  mkfs.ext4 -q -F -m0 "$device"
  mount "$device" mnt
  echo kept >mnt/file
  umount mnt
  bare rbd-nbd unmap "$device"
  [[ -z $(kubelet_finds "$image") && $(rbd status "$image") == "Watchers: none" ]]
  [[ -z $(bare rbd-nbd unmap "$device" 2>&1) ]]
  bare rbd-nbd unmap "$device"
  refused "is not mapped" bare nbd unmap "$device"
  refused "is not mapped" bare rbd-nbd unmap /dev/nbd999

  : "$(bare rbd-nbd map "$image" --id user -m "$(monitors)" -k "$(dirname "$CEPH_CONF")/keyring" 2>&1)"
  device=$(kubelet_finds "$image")
  mount "$device" mnt
  grep kept mnt/file
  # Another pod has started meanwhile, and has a copy of the mount.
  mkfifo leave
  unshare --mount sh -c 'touch started; read -r _ <leave; echo late >mnt/late' &
  pod=$!
  wait_for test -e started
  umount mnt
  refused "process $pod (sh) has it mounted on $PWD/mnt" bare nbd unmap "$device"
  for _ in 1 2; do
    warning=$(bare rbd-nbd unmap "$device" 2>&1)
    [[ $warning == *"will be unmapped when its last user has left: process $pod (sh)"* ]]
  done
  [[ $(pgrep -cf unmap-when-idle) == 1 ]]
  helper=$(pgrep -f unmap-when-idle)
  echo >leave
  wait "$pod"
  # A program that has only opened the device counts too.
  nap 12 3<"$device"
  [[ $(kubelet_finds "$image") == "$device" ]]
  wait_for rbd_is_unwatched "$image"
  wait_for is_unknown "$image"
  # A caller that has found the mapping at its last moment gets an error, and not the next image.
  other=$(bare rbd-nbd map "$image" --id user -m "$(monitors)" --key="$key")
  [[ $other != "$device" && $(kubelet_finds "$image") == "$other" ]]
  if dd if="$device" bs=4K count=1 iflag=direct | grep -qa ''; then false; fi
  bare rbd-nbd unmap "$image"
  kill "$helper"
  wait_for test ! -e "/sys/block/${device#/dev/}/pid"
  bare rbd-nbd unmap "$(bare rbd-nbd map "$image" --id user -m "$(monitors)" --key="$key" --device "$device")"
  rbd export --no-progress "$image" - >exported
  [[ $(debugfs -R "cat late" exported) == late ]]
  refused "rbd-nbd: cannot open rbd/absent: no such image" bare rbd-nbd map rbd/absent --id user -m "$(monitors)" --key="$key"
}

# Runs ceph-csi's line for map or attach, and prints its standard output. Nothing may go to standard error.
csi() {
  local status=0
  user_key | tr -d '\n' >keyfile
  bare rbd-nbd --id user -m "$(monitors)" --keyfile="$PWD/keyfile" --log-file "$PWD/log" "$@" --try-netlink \
    --reattach-timeout=300 --io-timeout=0 --cookie=0001-volume 2> >(cat >errors) || status=$?
  wait $!
  rm keyfile
  cat errors >&2
  [[ $status != 0 || ! -s errors ]] || status=2
  return $status
}

test_ceph_csi() {
  local image=csi$BOOT device writer
  nbd create "$image" --size 64M
  nbd create "other$BOOT" --size 128M
  bare rbd-nbd --help >help 2>errors
  grep -- --cookie help
  [[ ! -s errors && $(bare rbd-nbd list-mapped --format=json) == "[]" ]]
  device=$(csi map "rbd/$image" --notrim,rbd_cache_max_dirty_age=600)
  [[ $(<"/sys/block/${device#/dev/}/queue/discard_max_bytes") == 0 ]]
  [[ $(bare rbd-nbd list-mapped --format=json) == \
    '[{"id":'[0-9]*',"pool":"rbd","namespace":"","image":"'$image'","snap":"","device":"'$device'","cookie":"0001-volume"}]' ]]
  grep "writing through; for write-back, set NBD_STATE_DIR" log
  mkfs.ext4 -q "$device"
  mount "$device" mnt
  command rbd resize --no-progress "$image" --size 96M
  resize2fs "$device"
  head -c 1M /dev/urandom >data
  refused "rbd-nbd: $device has process" csi attach "rbd/$image" --device "$device"
  dd if=data of=mnt/unflushed bs=1M oflag=direct

  # The healer would wait for the watch to expire, but we need not.
  end_container /run/nbd
  dd if=data of=mnt/waiting bs=1M oflag=direct conv=fsync &
  writer=$!
  [[ $(bare rbd-nbd list-mapped --format=json) == "[]" ]]
  refused "rbd-nbd: must specify cookie to attach" rbd-nbd attach "$image" --device "$device"
  refused "rbd-nbd: cookie mismatch" rbd-nbd attach "$image" --device "$device" --cookie other
  refused "belongs to rbd/$image" csi attach "rbd/other$BOOT" --device "$device"
  [[ $(csi attach "rbd/$image" --device "$device" --notrim --rbd_cache_max_dirty_age=600) == "$device" ]]
  [[ $(blockdev --getsize64 "$device") == 100663296 ]]
  wait "$writer"
  bare rbd-nbd list-mapped --format=json | grep "\"device\":\"$device\""
  umount mnt
  bare rbd-nbd unmap "rbd/$image" --io-timeout=0,notrim
  refused "rbd-nbd: rbd/$image is not mapped" bare rbd-nbd unmap "rbd/$image"

  device=$(csi map "rbd/$image" --read-only)
  mount -o ro "$device" mnt
  cmp data mnt/unflushed
  cmp data mnt/waiting
  umount mnt
  # A volume that is fenced while the container is away, and then unstaged.
  cp /run/nbd/*/lineage.json .
  end_container /run/nbd
  ceph osd blocklist add "$(sed -n 's/.*"address": "\(.*\)"/\1/p' lineage.json)"
  refused "the last server was blocklisted" csi attach "rbd/$image" --device "$device" --read-only
  bare rbd-nbd unmap "rbd/$image"
  wait_for test ! -e "/sys/block/${device#/dev/}/pid"
}

rbd_is_unwatched() { [[ $(rbd status "$1") == "Watchers: none" ]]; }

test_our_list_equals_rbd_nbds() {
  local image="a<b&\"$BOOT" flags
  rbd namespace create "rbd/space$BOOT"
  nbd create "rbd/space$BOOT/$image" --size 1M
  nbd create "listed$BOOT" --size 1M
  rbd snap create --no-progress "listed$BOOT@monday"
  diff <(rbd-nbd list-mapped --format xml --pretty-format) <(stock list-mapped --format xml --pretty-format)
  stock --try-netlink map "listed$BOOT@monday" --cookie "two words" --debug_ms 0
  stock_16 map "listed$BOOT"
  [[ $(rbd-nbd --read_only map "rbd/space$BOOT/$image" --show-cookie --cookie '<&>' --no-rbd-cache) == "/dev/nbd2 <&>" ]]
  for flags in "" "--format json" "--format=xml" "--pretty-format --format json" "--format xml --pretty-format"; do
    # shellcheck disable=SC2086
    stock $flags list-mapped >theirs && rbd-nbd $flags list-mapped >ours
    diff theirs ours
  done
  [[ $(grep -c '<device>/dev' ours) == 3 ]]
  install "$NBD_16" nbd
  chmod 755 .
  CEPH_CONF=/dev/null setpriv --reuid 65534 ./nbd list-mapped --format xml --pretty-format | diff theirs -

  rbd-nbd unmap "listed$BOOT@monday"
  rbd-nbd unmap /dev/nbd1
  stock unmap "rbd/space$BOOT/$image"
  [[ -z $(stock list-mapped) && -z $(pgrep -r RSD -x rbd-nbd || true) ]]
  rbd_is_unwatched "listed$BOOT"
}

test_a_mounted_device_moves_from_rbd_nbd_to_us() {
  local image=moved$BOOT device cookie
  nbd create "$image" --size 100M
  nbd create "twin$BOOT" --size 100M
  device=$(stock_16 map "$image")
  mkfs.ext4 -q "$device"
  mount "$device" mnt
  refused "set up by ioctl" rbd-nbd detach "$device"
  grep "has it mounted on $PWD/mnt" refusal
  umount mnt
  rbd-nbd unmap "$image"

  read -r device cookie < <(stock map "$image" --try-netlink --show-cookie --reattach-timeout 300)
  mount "$device" mnt
  fill mnt >sums
  start_load
  rbd-nbd detach "$image"
  refused "rbd-nbd: no process attached to $device found" rbd-nbd detach "$device"
  refused "belongs to rbd/$image" rbd-nbd attach "twin$BOOT" --device "$device" --cookie "$cookie"
  rbd-nbd attach "$image" --device "$device" --cookie "$cookie"
  [[ $(stock list-mapped) == $(rbd-nbd list-mapped) && $(rbd-nbd list-mapped | wc -l) == 2 ]]
  # And from us to us, across a rename.
  rbd-nbd detach "$device"
  rbd rename "$image" "renamed$BOOT"
  rbd rename "twin$BOOT" "$image"
  rbd resize --no-progress "renamed$BOOT" --size 128M
  refused "belongs to another image of that name" rbd-nbd attach "$image" --device "$device" --cookie "$cookie"
  rbd-nbd attach "renamed$BOOT" --device "$device" --cookie "$cookie"
  [[ $(blockdev --getsize64 "$device") == 134217728 ]]
  stop_load
  umount mnt
  rbd-nbd unmap "renamed$BOOT"

  device=$(stock map "renamed$BOOT")
  e2fsck -fn "$device"
  verify "$device"
  stock unmap "$device"
}

test_attach_does_not_hide_lost_writes() {
  local device attach
  export NBD_STORE=$PWD/store
  nbd create disk --size 8M
  device=$(nbd map disk --cookie c)
  attach=(nbd attach disk --device "$device" --cookie c)
  nbd detach disk
  rm -r state
  "${attach[@]}"
  end_container state
  refused "its state in $PWD/state/mapping-" "${attach[@]}"
  refused "may hold writes" nbd unmap disk
  "${attach[@]}" --force
  dd if="$device" of=/dev/null iflag=direct bs=4K count=1
  nbd unmap disk
}

test_a_dead_mapping_does_not_hide_the_live_one() {
  local dead=() live
  export NBD_STORE=$PWD/store
  nbd create disk --size 1M
  for _ in 1 2; do
    dead+=("$(rbd-nbd map disk --read-only --cookie c)")
    rbd-nbd detach disk
  done
  live=$(rbd-nbd map disk --read-only)
  rbd-nbd unmap disk
  [[ ! -e /sys/block/${live#/dev/}/pid && -e /sys/block/${dead[0]#/dev/}/pid && -e /sys/block/${dead[1]#/dev/}/pid ]]
  for _ in 1 2; do rbd-nbd unmap disk; done
  refused "rbd-nbd: rbd/disk is not mapped" rbd-nbd unmap disk
}

test_a_device_is_read_only_exactly_if_it_was_mapped_so() {
  local image=readable$BOOT device
  nbd create "$image" --size 1M
  device=$(stock map "$image" --read-only --cookie 0001-volume)
  # The healer never gives --read-only. It first takes over from rbd-nbd, and then from us.
  rbd-nbd detach "$image"
  for _ in 1 2; do
    csi attach "rbd/$image" --device "$device"
    dd if="$device" of=/dev/null bs=4K count=1 iflag=direct
    [[ -z $(rbd lock ls "$image") ]]
    end_container /run/nbd
  done
  stock unmap "$device"

  [[ $(blockdev --getro "$device") == 1 ]]
  nbd map "$image" --device "$device" --cookie c
  dd if=/dev/zero of="$device" bs=4K count=1 oflag=direct
  blockdev --setro "$device"
  nbd detach "$image"
  nbd attach "$image" --device "$device" --cookie c
  blockdev --setrw "$device"
  dd if=/dev/zero of="$device" bs=4K count=1 oflag=direct
  nbd unmap "$image"
}

links_through() { [[ $(readlink "$link") == /proc/$1/* ]]; }

test_a_link_never_leads_to_a_device_that_another_program_has_taken() {
  local link=/dev/nbd-rbd/rbd/linked device worker
  export NBD_STORE=$PWD/store
  nbd create linked --size 1M
  rbd create "stranger$BOOT" --size 1M
  device=$(nbd map linked)
  kill -KILL "$(worker_pid)"
  wait_for grep -qs '"unplanned": 1' state/*/restarts.json
  [[ $link -ef $device ]]
  worker=$(worker_pid)
  kill -KILL "$(supervisor_pid)"
  wait_for links_through "$worker"
  [[ $link -ef $device ]]
  kill -KILL "$worker"
  wait_for have_ended "$worker"
  rm -r state
  stock unmap "$device"
  stock map "stranger$BOOT" --device "$device"
  [[ -L $link && ! -e $link ]]
  rbd-nbd unmap "$device"

  # Its processes are alive, but slow to end.
  device=$(nbd map linked)
  kill -STOP "$(worker_pid)"
  stock unmap "$device"
  [[ -L $link && ! -e $link ]]
  kill -CONT "$(worker_pid)"
  wait_for test ! -L $link
}

test_rbd_device_rbdmap_and_the_foreground() {
  local image=rbd/tool$BOOT device supervisor
  nbd create "$image" --size 1M
  read -r device cookie < <(rbd device map -t nbd "$image" -o try-netlink,io-timeout=0 --show-cookie)
  rbd device list -t nbd | grep "tool$BOOT .* $device"
  rbd device detach -t nbd "$image"
  [[ $(rbd device attach -t nbd "$image" --device "$device" --cookie "$cookie") == "$device" ]]
  rbd device unmap -t nbd "$image"

  echo "$image id=user,device-type=nbd" >rbdmap
  : "$(RBDMAPFILE=$PWD/rbdmap rbdmap map 2>&1)"
  rbd-nbd unmap "$image"

  rbd-nbd -f map "$image" >device &
  supervisor=$!
  wait_for test -s device
  mv log rotated
  kill -HUP "$supervisor" "$(worker_pid)"
  rbd-nbd list-mapped | grep "^$supervisor "
  rbd resize --no-progress "$image" --size 2M
  wait_for grep -q "resized to 2 MiB" log
  rbd-nbd unmap "$(<device)"
  wait "$supervisor"
}
