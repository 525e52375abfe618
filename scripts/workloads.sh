# shellcheck shell=bash
# A file system's work on /mnt, for `trace` and `compare-devices`. All but `make_tree` run in the guest.

# The tree is the host's C headers: some 20,000 small files.
make_tree() { tar -C /usr -cf "$1" include; }

format() {
  mkfs.ext4 -q -E nodiscard,lazy_journal_init=1 "$1"
  mount -o noinit_itable "$1" /mnt
  sqlite3 /mnt/db 'CREATE TABLE events (id INTEGER PRIMARY KEY, user, note); CREATE INDEX by_user ON events (user)'
  sync -f /mnt
}

# 200 transactions of one row, with a rollback journal and synchronous=FULL
sqlite() {
  local i
  for ((i = 0; i < 200; i++)); do
    echo 'INSERT INTO events (user, note) VALUES (random(), randomblob(200));'
  done | sqlite3 -cmd 'PRAGMA synchronous = FULL' /mnt/db
}

untar() { tar -C /mnt -xf /run/tree.tar && sync -f /mnt; }
read_tree() { tar -C /mnt -cf - include | cat >/dev/null; }
write_file() { dd if=/dev/zero of=/mnt/file bs=1M count=256 conv=fsync status=none; }
read_file() { dd if=/mnt/file of=/dev/null bs=1M status=none; }
