# shellcheck shell=bash
# Cases for encrypted mappings. `run` has the helpers.

# shellcheck source=tests/guest/writing.sh
source "$GUEST_TESTS/writing.sh"

UNLOCK=(--encryption-passphrase-file passphrase)
# Freeing memory overwrites only its start, so it is the end that is looked for.
PASSPHRASE='thirty-six bytes come before this:  correct horse'

#   format IMAGE CRYPTSETUP-FLAGS...
format() {
  printf %s "$PASSPHRASE" >passphrase
  nbd create "$1" --size "${SIZE:-10M}" --object-size 1M
  write_header "$1" passphrase "${@:2}"
}

#   write_header IMAGE PASSPHRASE-FILE CRYPTSETUP-FLAGS...
write_header() {
  local device
  device=$(nbd map "$1")
  cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --offset 4096 "${@:3}" "$device" "$2"
  nbd unmap "$1"
}

# Runs a command with the image's plain text at /dev/mapper/plain, through krbd and dm-crypt.
with_dm_crypt() {
  local device
  device=$(rbd device map -o noudev "$1")
  DM_DISABLE_UDEV=1 cryptsetup open --key-file passphrase "$device" plain
  "${@:2}"
  DM_DISABLE_UDEV=1 cryptsetup close plain
  rbd device unmap -o noudev "$device"
}

# Says whether any of these processes has the text in its memory.
#   remembers TEXT PID...
remembers() {
  /usr/bin/python3 - "$@" <<'END'
import contextlib, re, sys
for pid in sys.argv[2:]:
    with open(f"/proc/{pid}/mem", "rb") as memory:
        for start, end in re.findall(r"^(\w+)-(\w+) rw-p", open(f"/proc/{pid}/maps").read(), re.MULTILINE):
            # It may have been unmapped since.
            with contextlib.suppress(OSError):
                memory.seek(int(start, 16))
                if sys.argv[1].encode() in memory.read(int(end, 16) - int(start, 16)):
                    sys.exit(print("yes"))
print("no")
END
}

thorough_luks1_follows_a_resize_and_is_shared_with_dm_crypt_and_rbd_nbd() {
  local device attach
  modprobe -a dm-crypt xts
  format luks1 --type luks1 --key-size 256
  head -c 300K /dev/urandom >data
  device=$(nbd map luks1 --encryption-format luks1 "${UNLOCK[@]}")
  [[ $(blockdev --getss --getsize64 "$device" | xargs) == "512 $((8 << 20))" ]]
  rbd resize --no-progress luks1 --size 11M
  # The owner of the lock adds the header.
  (($(blockdev --getsize64 "$device") == 11 << 20))
  cp data "$device"
  refused "mapped decrypted" nbd bench luks1 --pattern write --overwrite
  nbd unmap luks1
  with_dm_crypt luks1 cmp -n 300K data /dev/mapper/plain

  # Nothing but its size says that this device is decrypted.
  device=$(rbd-nbd map luks1 --try-netlink --encryption-format luks1 "${UNLOCK[@]}")
  nbd detach "$device"
  attach=(nbd attach luks1 --device "$device" --cookie "$(<"/sys/block/${device#/dev/}/backend")")
  refused "only one of them is decrypted" "${attach[@]}" --force
  "${attach[@]}" "${UNLOCK[@]}"
  cmp -n 300K data "$device"
  nbd unmap luks1
}

test_luks2_survives_kills_and_restart_and_is_read_by_dm_crypt() {
  local device key text
  modprobe -a dm-crypt xts
  format luks2 --type luks2 --sector-size 4096
  cp passphrase doomed
  rbd feature enable luks2 journaling
  device=$(nbd map luks2 --cookie c --commit journal --encryption-passphrase-file doomed)
  rm doomed
  [[ $(remembers luks2 "$(supervisor_pid)") == yes ]]
  # It travels between them in base64.
  for text in "correct horse" "$(printf %s "${PASSPHRASE:36:12}" | base64)"; do
    [[ $(remembers "$text" "$(supervisor_pid)" "$(worker_pid)") == no ]]
  done
  blkdiscard -z "$device"
  start_writer "$device"
  nbd restart luks2
  # A write of less than a sector would wait to read the rest.
  dd if="$device" of=/dev/null bs=1M iflag=direct
  kill_worker_in_a_pause

  dd if="$device" of=/dev/null bs=1M iflag=direct
  pause_under_writer
  kill_both
  # The writer repeats one number of eight bytes.
  /usr/bin/python3 -c 'import re, sys; assert not re.search(rb"([^\0].\0{6})\1{63}", sys.stdin.buffer.read())' <state/*/dirty
  unpause
  cp passphrase wrong
  echo >>wrong
  refused "without its last newline" nbd attach luks2 --device "$device" --cookie c --encryption-passphrase-file wrong
  refused "give --encryption-passphrase-file" nbd attach luks2 --device "$device" --cookie c --force
  nbd attach luks2 --device "$device" --cookie c --commit journal "${UNLOCK[@]}"
  has_logged 2 "recovered .*B of writes"
  writer_moves
  commits_to journal
  cp -r state state-copy
  touch stop
  wait "$writer"
  nbd unmap luks2

  rbd export --no-progress luks2 - >image
  key=$(cryptsetup luksDump -q --dump-volume-key --volume-key-file key --key-file passphrase image >&2 && base64 -w0 key)
  if grep -rF -e "correct horse" -e "$key" state-copy log; then false; fi
  rbd feature disable luks2 journaling
  with_dm_crypt luks2 cmp model /dev/mapper/plain
}

# Makes `parent`, which begins with the file `model`, and its `clone`, whose passphrase is in `own`.
make_chain() {
  format parent --type luks1
  head -c 4M /dev/urandom >model
  cp model "$(nbd map parent "${UNLOCK[@]}")"
  nbd unmap parent
  rbd snap create --no-progress parent@base
  rbd clone --rbd-default-clone-format 2 parent@base clone
  echo own >own
  write_header clone own --type luks2 --sector-size 4096 --offset 6144
}

# Changes 4 KiB of the device and of the file `model`, in the object of this number.
#   touch_object DEVICE NUMBER
touch_object() {
  local target
  for target in "$1 oflag=direct" model; do
    # shellcheck disable=SC2086 # the device has a flag
    dd if=model bs=4K count=1 seek=$(($2 * 256 + 1)) conv=notrunc of=$target
  done
}

# Each write is the first to its object, so whoever stores it copies up from the parent, and needs both keys.
test_a_clone_with_its_own_key_survives_kills_restart_and_attach() {
  local device flags=(--cookie c --rbd_cache_max_dirty_age=600) keys=(--encryption-passphrase-file own "${UNLOCK[@]}")
  make_chain
  device=$(nbd map clone --cache writeback "${flags[@]}" "${keys[@]}")
  touch_object "$device" 1
  nbd restart clone
  touch_object "$device" 2
  kill -KILL "$(worker_pid)"
  wait_for has_logged 1 "recovered .*B of writes"
  touch_object "$device" 3
  kill_both
  refused "give --encryption-passphrase-file" nbd attach clone --device "$device" "${flags[@]}" --force
  nbd attach clone --device "$device" "${flags[@]}" "${keys[@]}"
  has_logged 2 "recovered .*B of writes"
  dd if="$device" bs=1M count=4 iflag=direct | cmp model
  nbd unmap clone
}

objects_of() { rbd du --format json "$1" | sed 's/.*"used_size":\([0-9]*\).*/\1/' | awk '{print $1 / 1048576}'; }

test_mount_takes_a_passphrase_and_fstrim_frees_objects() {
  local full
  SIZE=66M format volume --type luks2 --sector-size 4096
  nbd mount volume mnt "${UNLOCK[@]}"
  head -c 4M /dev/zero >mnt/doomed
  echo kept >mnt/kept
  sync -f mnt
  full=$(objects_of volume)
  rm mnt/doomed
  sync -f mnt
  fstrim mnt
  (($(objects_of volume) <= full - 3))
  nbd umount mnt
  modprobe -a dm-crypt xts
  with_dm_crypt volume debugfs -R "dump kept kept" /dev/mapper/plain
  [[ $(<kept) == kept ]]
}

thorough_mount_never_mixes_up_plain_text_and_cipher_text() {
  local device
  format guarded --type luks1
  refused "krbd does not decrypt" nbd mount guarded mnt --driver krbd "${UNLOCK[@]}"
  refused "give --encryption-passphrase-file" nbd mount guarded mnt --driver nbd
  echo wrong >wrong
  refused "passphrase is wrong" nbd mount guarded mnt --encryption-passphrase-file wrong
  device=$(nbd map guarded)
  refused "mapped without decryption on $device" nbd mount guarded mnt "${UNLOCK[@]}"
  nbd unmap guarded
  device=$(nbd map guarded "${UNLOCK[@]}")
  [[ $(nbd mount guarded mnt "${UNLOCK[@]}") == "$device" && $(nbd mount guarded mnt "${UNLOCK[@]}") == "$device" ]]
  nbd umount mnt
}

# It leaves its devices mapped, and so comes last.
test_attach_neither_starts_decrypting_nor_changes_the_key() {
  local device
  format changed --type luks1
  device=$(nbd map changed --cookie c)
  nbd detach changed
  refused "without the encryption flags" nbd attach changed --device "$device" --cookie c --force "${UNLOCK[@]}"
  nbd unmap "$device"

  device=$(nbd map changed --cookie c "${UNLOCK[@]}")
  nbd detach changed
  cryptsetup luksFormat -q --type luks1 --pbkdf-force-iterations 1000 "$(nbd map changed)" passphrase
  refused "another key" nbd attach changed --device "$device" --cookie c --force "${UNLOCK[@]}"
}
