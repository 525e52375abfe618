# shellcheck shell=bash
# Our image and manifests on Kubernetes 1.34, with `csi-stand-in` for ceph-csi. `run` has the helpers.
# shellcheck disable=SC2016 # `wait_for eval` expands its text anew each time

# shellcheck source=tests/guest/kubernetes.sh
source "$GUEST_TESTS/kubernetes.sh"
# shellcheck source=tests/guest/metrics.sh
source "$GUEST_TESTS/metrics.sh"
MANIFESTS=$PROJECT/packaging/kubernetes

# It has ceph-csi's names, and knows nothing of us until it is patched.
plugin() {
  cat <<END
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: csi-rbdplugin}
spec:
  selector: {matchLabels: {app: csi-rbdplugin}}
  template:
    metadata: {labels: {app: csi-rbdplugin}}
    spec:
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      containers:
        - name: csi-rbdplugin
          image: localhost/busybox:1
          command: [/case/csi-stand-in, start]
          securityContext: {privileged: true}
          volumeMounts:
            - {name: case, mountPath: /case}
            - {name: dev, mountPath: /dev}
            - {name: plugins, mountPath: /var/lib/kubelet/plugins, mountPropagation: Bidirectional}
      volumes:
        - {name: case, hostPath: {path: $PWD}}
        - {name: dev, hostPath: {path: /dev}}
        - {name: plugins, hostPath: {path: /var/lib/kubelet/plugins}}
END
}

# The running container whose first process has this command line.
container_of() { sed -n 's|.*/||p' "/proc/$(pgrep -oxf "$1")/cgroup"; }
plugin_container() {
  local pid
  for pid in $(pgrep -xf "sleep 365d"); do [[ ! -d /proc/$pid/root/case ]] || sed -n 's|.*/||p' "/proc/$pid/cgroup"; done
}
csi() { ctr -n k8s.io tasks exec --exec-id "$1" "$(plugin_container)" /case/csi-stand-in "$1" </dev/null; }
has_started() { (($(grep -c started calls) == $1)); }
rolled_out() { kubectl rollout status --timeout 240s "daemonset/$1"; }
daemon_container() { container_of "nbd daemon --container"; }
volume_log() { cat /var/log/ceph/rbd-nbd-0001-volume.log; }

test_volumes_outlive_the_plugin_and_the_daemon() {
  local worker old data='{name: data, hostPath: {path: /var/lib/kubelet/plugins/stand-in/0001-volume}}'
  # The upgrade must not rely on the node's clock agreeing with the controller's.
  date --set '+5 seconds'
  start_node
  kubectl apply --dry-run=server -f "$MANIFESTS/storage-class.yaml"
  rbd create "csi$BOOT" --size 64M --image-feature "$(sed -n 's/.*imageFeatures: //p' "$MANIFESTS/storage-class.yaml")"
  echo "csi$BOOT" >image && monitors >addresses && user_key >key && touch calls
  cp "$GUEST_TESTS/csi-stand-in" .
  sed "s/127\.0\.0\.1/$GUEST_ADDRESS/" "$MANIFESTS/daemon.yaml" | apply
  plugin >"$OUT/kube/plugin.yaml"
  kubectl patch --local -f "$OUT/kube/plugin.yaml" --patch-file "$MANIFESTS/ceph-csi-patch.yaml" -o yaml | apply
  rolled_out nbd-daemon
  wait_for has_started 1
  csi stage
  [[ $(sed -n 's|.*/||p' "/proc/$(worker_pid)/cgroup") == $(daemon_container) ]]
  pod writer "truncate -s 4M /data/file; sleep 3600" '{name: data, mountPath: /data}' "$data"
  await pod/writer --for condition=Ready
  wait_for pgrep -xf "sleep 3600"
  start_writer "$(pod_root)/data/file"
  [[ $(metric 'cache_info.*mode="writeback"') == 1 ]]
  [[ $(health) == "failed=0 fenced=0 in_use=1 supervised=1 up=1" ]]

  # The plugin is killed, and then replaced. The same worker serves all along.
  worker=$(worker_pid)
  ctr -n k8s.io tasks kill --all --signal KILL "$(plugin_container)"
  writer_moves
  wait_for has_started 2
  kubectl rollout restart daemonset/csi-rbdplugin
  wait_for has_started 3
  [[ $(worker_pid) == "$worker" && $(metric 'restarts_total.*unplanned') == 0 ]]

  # The daemon's container is killed while the cluster lacks writes, and while a process in it waits for the device.
  old=$(daemon_container)
  pause_under_writer
  ctr -n k8s.io tasks exec --detach --exec-id waiting "$old" \
    sh -c "nbd device-task /dev/nbd0 '\"Sync\"' >/dev/null 2>&1 &" </dev/null
  wait_for eval 'grep -x 0::/ "/proc/$(pgrep -nf ^nbd.device-task)/cgroup"'
  ctr -n k8s.io tasks kill --all --signal KILL "$old"
  wait_for eval '[[ $(daemon_container) != @($old|) ]]'
  unpause
  wait_for eval 'volume_log | grep "recovered .*B of writes"'
  writer_moves

  # An upgrade.
  kubectl rollout restart daemonset/nbd-daemon
  wait_for eval 'volume_log | grep "all writes are stored, for the end of the container"'
  wait_for metric_is 'restarts_total.*unplanned' 2
  writer_moves

  # The hook freezes the host's mount, so the snapshot's journal needs no replay.
  rbd snap create --no-progress "csi$BOOT@frozen"
  rbd export --no-progress "csi$BOOT@frozen" - >exported
  [[ $(dumpe2fs -h exported) == *has_journal* && $(dumpe2fs -h exported) != *needs_recovery* ]]
  writer_moves

  rbd resize --no-progress "csi$BOOT" --size 128M
  csi expand
  (($(df --output=size "$(pod_root)/data" | tail -1) > 100 * 1024))
  stop_writer
  kubectl delete pod writer
  csi unstage
  wait_for is_tidy
  [[ $(paste -sd ' ' calls) == "--help started list-mapped map --help list-mapped started --help list-mapped started list-mapped unmap" ]]
  [[ $(rbd status "csi$BOOT") == "Watchers: none" && -z $(rbd lock ls "csi$BOOT") ]]
  rbd export --no-progress "csi$BOOT" - >exported
  e2fsck -fn exported
  debugfs -R "cat file" exported | cmp model
}
