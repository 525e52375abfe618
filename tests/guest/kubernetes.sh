# shellcheck shell=bash
# Helpers for the cases that run a kubelet. Its control plane is on the host, in $OUT/kube.

# shellcheck source=tests/guest/writing.sh
source "$GUEST_TESTS/writing.sh"
# shellcheck source=/dev/null
source "$OUT/kube/env"
PROJECT=$(realpath "$GUEST_TESTS/../..")
KUBECTL=$(command -v kubectl)

kubectl() { on-host "$KUBECTL" --kubeconfig "$KUBECONFIG" --cache-dir "$KUBECACHEDIR" "$@"; }
apply() { cat >"$OUT/kube/manifest" && kubectl apply -f "$OUT/kube/manifest"; }
await() { kubectl wait --timeout 240s "$@"; }

# The kubelet has none of our variables, and the rbd module is not to be had. After a failure, it shows the events.
start_node() {
  export NBD_STATE_DIR=/run/nbd
  echo "install rbd /bin/false" >/etc/modprobe.d/no-rbd.conf
  trap 'cat log; kubectl get events --sort-by .lastTimestamp | tail -40; tail -n 30 "$OUT"/kube/log/pods/*/*/*.log' ERR
  [[ -d /run/kube-up ]] || env -i PATH="$PATH" NBD_LOG_FILE="$PWD/log" "$PROJECT/scripts/kube-up" "$OUT/kube" node
}

# A pod whose container has the case's folder as /case.
#   pod NAME COMMAND MORE-MOUNTS MORE-VOLUMES [DEVICES]
pod() {
  apply <<END
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  hostNetwork: true
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  containers:
    - name: main
      image: localhost/busybox:1
      command: [sh, -c, "$2"]
      volumeMounts: [{name: case, mountPath: /case}, $3]
      volumeDevices: [${5:-}]
  volumes: [{name: case, hostPath: {path: $PWD}}, $4]
END
}

# The root folder of the one pod that sleeps for an hour.
pod_root() { echo "/proc/$(pgrep -xf "sleep 3600")/root"; }

stop_writer() {
  touch stop
  wait "$writer"
  rm stop
}

# No device, process, mount or state of a mapping is left.
is_tidy() {
  ! compgen -G "/sys/block/nbd*/pid" && ! compgen -G "/run/nbd/mapping-*" && ! compgen -G "/dev/nbd-rbd/*" &&
    ! grep "nbd[0-9]" /proc/mounts && ! pgrep -x nbd-worker && ! grep rados-nbd /proc/keys
}
