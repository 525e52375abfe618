# shellcheck shell=bash
# Cases for a kernel before 6.4, which hides the netlink family from other network namespaces. `run` has the helpers.

test_ioctl_fallback() {
  export NBD_STORE=$PWD/store
  nbd create disk --size 400M
  nbd create other --size 1M
  device=$(unshare --net nbd map disk)
  grep '"interface": "ioctl"' state/*/mapping.json
  [[ $(tr '\0' ' ' <"/proc/$(<"/sys/block/${device#/dev/}/pid")/cmdline") == "nbd map disk " ]]
  [[ $(unshare --net nbd map other) != "$device" && $(nbd list-mapped | wc -l) == 3 ]]
  mkfs.ext4 -q "$device"
  mount "$device" mnt
  fill mnt >sums
  unshare --net nbd restart disk
  fstrim mnt
  umount mnt
  unshare --net nbd unmap disk
  nbd unmap other
  [[ -z $(ls state) ]]

  device=$(nbd map disk)
  grep '"interface": "netlink"' state/*/mapping.json
  kill -KILL "$(worker_pid)"
  check_file_system ext4 "$device"
  verify "$device"
  nbd unmap disk
}
