# shellcheck shell=bash
# Cases for `provision`, `mount` and `umount`. `run` has the helpers.

is_unmapped() {
  [[ -z $(nbd list-mapped) && ! -e /sys/bus/rbd/devices/0 && -z $(find state -mindepth 2) ]]
}

write_manifests() {
  cat >secret.yaml <<END
apiVersion: v1
kind: Secret
metadata: {name: ceph}
stringData: {key: "$(user_key legacy)"}
END
  cat >claim.yaml <<END
kind: StorageClass
metadata: {name: fast}
provisioner: kubernetes.io/rbd
parameters: {monitors: "$(monitors)", adminId: legacy, adminSecretName: ceph, userSecretName: ceph, fsType: $2}
---
kind: PersistentVolumeClaim
metadata: {name: $1, uid: $(</proc/sys/kernel/random/uuid)}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 320M}}}
END
}

# Without ceph.conf, so that all comes from the manifests.
on_node() { env -u CEPH_ARGS -u CEPH_CONF "$@"; }

test_a_claim_is_provisioned_and_mounted_by_either_driver() {
  local device global uuid
  write_manifests "claim$BOOT" xfs
  on_node nbd provision -f secret.yaml claim.yaml >volume.yaml
  device=$(on_node nbd mount -f volume.yaml secret.yaml mnt --driver nbd --fs-group 2000 -o noexec)
  global=state/mounts/rbd-image-$(sed -n 's/ *image: //p' volume.yaml)
  [[ $device == /dev/nbd* && $(findmnt -no SOURCE,FSTYPE "$global") == "$device xfs" ]]
  [[ $(on_node nbd mount -f volume.yaml -f secret.yaml "second place" --read-only) == "$device" ]]
  [[ $(findmnt -no OPTIONS mnt) == rw,*noexec* && $(findmnt -no OPTIONS "second place") == ro,relatime* ]]
  fill mnt >sums
  (cd "second place" && md5sum --check --quiet ../sums)
  if touch "second place/file"; then false; fi
  [[ $(stat -c '%g %a' mnt mnt/large) == $'2000 2775\n2000 644' ]]
  touch outside
  ln -s "$PWD/outside" mnt/link

  on_node nbd mount -f volume.yaml secret.yaml mnt --fs-group 3000
  [[ $(findmnt -n mnt | wc -l) == 1 ]]
  [[ $(stat -c '%g %a' mnt/{small,large,link} outside) == $'3000 2775\n3000 664\n3000 777\n0 644' ]]
  refused "already, but writable" on_node nbd mount -f volume.yaml secret.yaml mnt --read-only
  uuid=$(blkid -p -o value -s UUID "$device")
  refused "fuser -vm" nbd umount mnt <mnt/large
  nbd umount mnt/
  nbd umount mnt
  findmnt "$global"
  nbd umount "second place"
  is_unmapped

  device=$(on_node nbd mount -f volume.yaml secret.yaml mnt)
  [[ $device == /dev/rbd* && $(blkid -p -o value -s UUID "$device") == "$uuid" ]]
  (cd mnt && md5sum --check --quiet ../sums)
  echo "by krbd" >mnt/file
  # What is left after a plain umount is still undone.
  umount mnt
  nbd umount mnt
  is_unmapped

  on_node nbd provision -f secret.yaml claim.yaml --csi --cluster-id main >csi.yaml
  cat >config.yaml <<END
kind: ConfigMap
data: {config.json: '[{"clusterID": "main", "monitors": ["$(monitors)"]}]'}
---
kind: Secret
metadata: {name: ceph}
stringData: {userID: user, userKey: "$(user_key)"}
END
  on_node nbd mount -f csi.yaml config.yaml mnt --driver nbd --read-only
  grep "by krbd" mnt/file
  refused "mounted read-only on this node" on_node nbd mount -f csi.yaml config.yaml other
  [[ ! -e other ]]
  nbd umount mnt
  is_unmapped
}

test_auto_falls_back_and_mappings_are_reused() {
  local image=auto$BOOT device
  export CEPH_ARGS="--id legacy"
  nbd create "$image" --size 32M
  rmmod rbd || true
  mount --bind /dev/null "$(modinfo -n rbd)"
  refused "the rbd module is missing" nbd mount "$image" mnt --driver krbd
  [[ $(nbd mount "$image" mnt 2>notes) == /dev/nbd* ]]
  umount "$(modinfo -n rbd)"
  grep "using nbd, since krbd cannot: the rbd module is missing" notes
  echo kept >mnt/file
  nbd umount mnt

  # The one feature that these kernels lack.
  rbd feature enable "$image" journaling
  nbd mount "$image" mnt 2>&1 | grep "using nbd, since krbd cannot.*feature" -z
  nbd umount mnt
  nbd mount "$image" mnt --commit journal
  commits_to journal
  echo journaled >mnt/journaled
  nbd umount mnt
  rbd feature disable "$image" journaling

  device=$(rbd device map -o noudev "$image")
  [[ $(nbd mount "$image" mnt --driver nbd) == "$device" ]]
  nbd umount mnt
  device=$(rbd-nbd map "$image")
  nbd create "$image" --size 32M --store store
  [[ $(nbd mount "$image" mnt --store store) != "$device" ]]
  nbd umount mnt
  mkdir theirs
  mount "$device" theirs
  [[ $(nbd mount "$image" mnt --driver krbd) == "$device" ]]
  refused "is mounted at $PWD/theirs already" nbd mount "$image" theirs
  refused "by another program" nbd umount theirs
  nbd umount mnt 2>&1 | grep "stays mapped"
  umount theirs
  nbd unmap "$image"
  is_unmapped
}

test_a_key_that_krbd_cannot_use_leads_to_nbd_and_is_never_shown() {
  local image=key$BOOT key
  key=$(user_key)
  nbd create "$image" --size 32M
  [[ $(nbd mount "$image" mnt 2>notes) == /dev/nbd* ]]
  grep "using nbd, since krbd cannot: this kernel does not know the key's type" notes
  nbd umount mnt

  # Ceph 16's rbd cannot parse the key, and quotes it.
  mkdir old
  ln -s /usr/bin/rbd old/rbd
  { cat "$CEPH_CONF" && printf '[client]\nlog file = %s\n' "$PWD/ceph.log"; } >ceph.conf
  { cat ceph.conf && echo "key = $key"; } >keyed.conf
  (old/rbd ls -c keyed.conf --log-file= 2>&1 || true) | grep -F "$key"
  old_rbd() {
    PATH=$PWD/old:$PATH refused "rbd does not know the key's type" nbd mount "$image" mnt --driver krbd "$@" >>notes
  }
  old_rbd -c ceph.conf
  old_rbd -c keyed.conf
  old_rbd -c ceph.conf --key "$key"
  CEPH_ARGS="--id user --key $key" old_rbd -c ceph.conf

  echo "echo \"\$CEPH_ARGS, not today\" >&2; cat $PWD/keyed.conf >&2; false" >hook
  chmod +x hook
  CEPH_ARGS="--id user --key $key" nbd map "$image" --quiesce --quiesce-hook hook
  if rbd snap create --no-progress "$image@refused"; then false; fi
  nbd unmap "$image"
  grep -F -- "--id user --key [key hidden]" log
  if grep -rF "${key:16:12}" notes log ceph.log state; then false; fi
}

# Makes the snapshots `quiesced` and `crashed` of a mounted file system. The latter has a file in its journal alone.
#   make_snapshots IMAGE MKFS...
make_snapshots() {
  local device
  rbd create "$1" --size 320M
  device=$(nbd map "$1" --quiesce)
  "${@:2}" "$device"
  mount "$device" mnt
  echo first >mnt/quiesced
  rbd snap create --no-progress "$1@quiesced"
  echo second >mnt/synced
  sync mnt/synced
  rbd snap create --no-progress "$1@crashed" --skip-quiesce
  umount mnt
  nbd unmap "$1"
}

has_no_replay_devices() { [[ -z $(losetup) && $(ls /dev/mapper) == control && ! -e /dev/dm-0 ]]; }

test_a_snapshot_of_xfs_is_replayed_in_memory() {
  local image=xfs$BOOT device pod
  export CEPH_ARGS="--id legacy"
  make_snapshots "$image" mkfs.xfs -qK
  device=$(nbd mount "$image@quiesced" mnt --driver nbd)
  [[ $(nbd mount "$image@quiesced" other) == "$device" && ! -e mnt/synced ]]
  if touch mnt/file; then false; fi
  nbd umount mnt
  grep first other/quiesced
  # Another pod has started meanwhile, and has a copy of the mount.
  mkfifo leave
  unshare --mount sh -c 'touch started; read -r _ <leave' &
  pod=$!
  wait_for test -e started
  nbd umount other 2>&1 | grep "stays mapped"
  [[ $(nbd mount "$image@quiesced" mnt) == "$device" ]]
  grep first mnt/quiesced
  echo >leave
  wait "$pod"
  nbd umount mnt
  nbd mount "$image@crashed" mnt --driver krbd
  grep second mnt/synced
  nbd umount mnt
  is_unmapped
  has_no_replay_devices
}

thorough_a_journal_is_replayed_only_while_nobody_can_write() {
  local image=ext4$BOOT
  export CEPH_ARGS="--id legacy"
  make_snapshots "$image" mkfs.ext4 -q -Enodiscard
  rbd snap rollback --no-progress "$image@crashed"
  nbd serve "$image" --socket socket &
  wait_for test -S socket
  refused "another client has the image open" nbd mount "$image" mnt --read-only
  kill $! && wait $!
  mkdir bin && ln -s /bin/false bin/dmsetup
  PATH=$PWD/bin:$PATH refused "ext4 journal needs replay" nbd mount "$image" mnt --read-only --driver nbd
  nbd mount "$image" mnt --read-only -o norecovery --driver nbd
  [[ -e mnt/quiesced && ! -e mnt/synced ]]
  nbd umount mnt
  nbd mount "$image" mnt --read-only --driver nbd
  grep second mnt/synced
  nbd umount mnt
  is_unmapped
  has_no_replay_devices
}

test_only_a_blank_device_is_formatted() {
  local device content
  export NBD_STORE=$PWD/store
  nbd create disk --size 32M
  refused "a read-only volume is never formatted" nbd mount disk mnt -o noatime,ro
  # It is too small for XFS. Then a mkfs that fails half-way.
  refused "mkfs.xfs failed" nbd mount disk mnt --fs-type xfs
  mkdir bin
  echo $'#!/bin/bash\necho junk | dd of="${*: -1}" conv=notrunc; false' >bin/mkfs.ext4
  chmod +x bin/mkfs.ext4
  PATH=$PWD/bin:$PATH refused "mkfs.ext4 failed" nbd mount disk mnt
  is_unmapped

  device=$(nbd map disk)
  refused "is blank, but in use" nbd mount disk mnt 3<"$device"
  for content in "data of no known kind" swap "a dos partition table"; do
    case $content in
      data*) echo precious | dd of="$device" bs=1M seek=31 ;;
      swap) mkswap "$device" ;;
      *) echo , | sfdisk --quiet --wipe always "$device" ;;
    esac
    md5sum "$device" >sum
    refused "it holds $content" nbd mount disk mnt
    md5sum --check sum
  done
  mkfs.ext4 -q -F "$device"
  wipefs --all --force --types dos "$device"
  refused "it holds ext4, not xfs" nbd mount disk mnt --fs-type xfs
  refused "mount failed" nbd mount disk mnt -o nonsense
  debugfs -w -R "ssv state 0" "$device"
  debugfs -w -R "set_bg 0 free_blocks_count 1" "$device"
  # Read-only gets a device that cannot replay a journal, and a copy of the store is another image.
  cp -a store copy
  [[ $(nbd mount disk mnt --store copy) != "$device" ]]
  nbd umount mnt
  refused "another process is using it" nbd mount disk mnt --read-only
  nbd mount disk mnt 2>&1 | grep "fsck has mended"
  nbd umount mnt

  device=$(nbd map disk)
  debugfs -w -R "clri <2>" "$device"
  debugfs -w -R "ssv state 2" "$device"
  nbd unmap disk
  refused "needs repair by hand" nbd mount disk mnt
  is_unmapped
}

thorough_another_nodes_watch_is_waited_for() {
  local image=busy$BOOT other waiter held refusal
  nbd create "$image" --size 32M
  nbd create "held$BOOT" --size 32M
  nbd serve "held$BOOT" --socket held &
  held=$!
  nbd mount "$image" mnt --driver nbd
  nbd umount mnt
  nbd serve "$image" --socket socket &
  other=$!
  wait_for test -S socket -a -S held
  (refused "rbd image rbd/held$BOOT is still being used" nbd mount "held$BOOT" never) &
  refusal=$!

  nbd mount "$image" mnt --read-only --driver nbd
  nbd umount mnt
  nbd mount "$image" mnt --driver nbd 2>notes &
  waiter=$!
  wait_for grep -q "waiting up to a minute" notes
  [[ -z $(nbd list-mapped) ]]
  kill "$other"
  wait "$waiter"
  touch mnt/file
  fence
  wait_for grep -q blocklisted log
  refused "writes" nbd umount mnt
  nbd unmap "$image" --force || true
  nbd umount mnt
  wait "$refusal"
  kill "$held"
  is_unmapped
}
