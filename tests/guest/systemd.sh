# shellcheck shell=bash
# Prepares a boot of systemd in which a service mounts a volume and ends, and another writes to it and powers off.
# tests/test_guest.py judges the image afterwards.

prepare() {
  local units=/etc/systemd/system
  # None of the host's services, mounts or claims to be a container.
  rm -rf /etc/systemd/system /etc/fstab /.dockerenv /run/.containerenv /usr/lib/systemd/system/*.target.wants
  mkdir $units
  echo 0123456789abcdef0123456789abcdef >/etc/machine-id
  export -p | grep -E ' (PATH|CEPH_CONF|CEPH_ARGS|OUT|BOOT)=' >/run/environment
  printf '[Unit]\nRequires=writer.service dbus.socket\n' >$units/default.target
  cat >$units/starter.service <<'END'
[Unit]
Requires=dbus.service
After=dbus.service
[Service]
Type=oneshot
# systemd has given the loopback device the address by which the guest knows its host.
ExecStartPre=busybox ip address flush dev lo
ExecStart=bash -c 'source /run/environment; nbd mount systemd$$BOOT /run/volume --driver nbd --log-file $$OUT/log >>$$OUT/log 2>&1'
END
  cat >$units/writer.service <<'END'
[Unit]
Requires=starter.service
After=starter.service
SuccessAction=poweroff
FailureAction=poweroff
OnFailure=poweroff.target
[Service]
Type=oneshot
ExecStart=bash -c 'source /run/environment; cat /proc/$$(</sys/block/nbd0/pid)/cgroup >$$OUT/cgroup; echo unsynced >/run/volume/file'
END
}
