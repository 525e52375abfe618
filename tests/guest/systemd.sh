# shellcheck shell=bash
# Installs the package in $OUT, and prepares a boot of systemd with two volumes. A service mounts one through the
# daemon and ends; the package's unit maps the other, for fstab. Another service upgrades, writes to both and powers off.
# tests/test_guest.py judges the images afterwards.

take_over_rbd_nbd() {
  local stock
  stock=$(md5sum </usr/bin/rbd-nbd)
  nbd-as-rbd-nbd on
  nbd-as-rbd-nbd on
  [[ $(realpath /usr/bin/rbd-nbd) == /usr/bin/nbd && $(md5sum </usr/bin/rbd-nbd.stock) == "$stock" ]]
  nbd-as-rbd-nbd off
  nbd-as-rbd-nbd off
  [[ $(md5sum </usr/bin/rbd-nbd) == "$stock" && ! -e /usr/bin/rbd-nbd.stock ]]
}

prepare() {
  local units=/etc/systemd/system instance
  # The package loads the host's librados.
  export PATH=/usr/sbin:/usr/bin:/run/job/bin CEPH_ARGS=$LEGACY_ARGS
  dpkg --install --no-triggers "$OUT"/*.deb
  rm "$OUT"/*.deb
  take_over_rbd_nbd

  # None of the host's services, mounts or claims to be a container.
  rm -rf /etc/systemd/system /etc/fstab /.dockerenv /run/.containerenv /usr/lib/systemd/system/*.target.wants
  mkdir $units
  echo 0123456789abcdef0123456789abcdef >/etc/machine-id
  export -p | grep -E ' (PATH|CEPH_CONF|CEPH_ARGS|OUT|BOOT)=' >/run/environment
  printf '[Unit]\nRequires=writer.service dbus.socket\n' >$units/default.target

  # It stands for a machine's network. systemd has given the loopback device the address by which the guest knows its host.
  cat >$units/network.service <<'END'
[Unit]
Wants=dbus.service systemd-udevd.service
After=dbus.service systemd-udevd.service
Before=network-online.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=busybox ip address flush dev lo
[Install]
WantedBy=network-online.target
END
  instance=$(systemd-escape "rbd/fs-tab $BOOT")
  systemctl enable network.service rados-nbd-daemon "rados-nbd@$instance"
  mkdir $units/rados-nbd@.service.d
  printf '[Service]\nStandardOutput=append:%s\n' "$OUT/unit-output" >$units/rados-nbd@.service.d/output.conf
  echo "CEPH_CONF=$CEPH_CONF" >/etc/default/rados-nbd
  echo "OPTIONS=$LEGACY_ARGS --exclusive --log-file $OUT/unit-log" >"/etc/rados-nbd/$instance.conf"
  printf '%s\n' "/dev/nbd-rbd/rbd/fs-tab\\040$BOOT /run/fstab ext4 _netdev,nofail,x-systemd.device-timeout=150 0 0" >/etc/fstab

  cat >$units/starter.service <<'END'
[Unit]
Wants=network-online.target rados-nbd-daemon.service
After=network-online.target
[Service]
Type=oneshot
ExecStartPre=sh -c 'until test -S /run/nbd/daemon; do sleep 0.2; done'
ExecStart=bash -c 'source /run/environment; nbd mount systemd$$BOOT /run/volume --driver nbd --log-file $$OUT/log >$$OUT/device 2>&1'
END
  cat >/run/write <<'END'
source /run/environment
set -e
systemctl restart 'rados-nbd@*'
ls /run/nbd/*/resume >"$OUT/daemons"
systemctl restart rados-nbd-daemon
nbd restart --all
nbd stats --interval 0 >"$OUT/stats"
nbd list-mapped >"$OUT/mapped"
cat "/proc/$(<"/sys/block/$(basename "$(<"$OUT/device")")/pid")/cgroup" >"$OUT/cgroup"
echo unsynced | tee /run/volume/file >/run/fstab/file
END
  cat >$units/writer.service <<'END'
[Unit]
Wants=multi-user.target
Requires=starter.service
After=starter.service
RequiresMountsFor=/run/fstab
SuccessAction=poweroff
FailureAction=poweroff
OnFailure=poweroff.target
[Service]
Type=oneshot
ExecStart=bash /run/write
END
}
