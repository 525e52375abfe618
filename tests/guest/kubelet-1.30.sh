# shellcheck shell=bash
# Kubernetes 1.30's in-tree plugin, with nbd as its rbd-nbd. `run` has the helpers.
# shellcheck disable=SC2016 # `wait_for eval` expands its text anew each time

# shellcheck source=tests/guest/kubernetes.sh
source "$GUEST_TESTS/kubernetes.sh"
mkdir /run/bin && ln -s "$(command -v nbd)" /run/bin/rbd-nbd && PATH=/run/bin:$PATH

class() {
  cat <<END
apiVersion: v1
kind: Secret
metadata: {name: ceph}
type: kubernetes.io/rbd
stringData: {key: "$(user_key)"}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: rbd}
provisioner: kubernetes.io/rbd
allowVolumeExpansion: true
parameters: {monitors: "$(monitors)", pool: $pool, adminId: user, adminSecretName: ceph, userSecretName: ceph}
---
END
}

#   claim NAME SIZE VOLUME-MODE
claim() {
  cat <<END
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: $1}
spec: {accessModes: [ReadWriteOnce], volumeMode: $3, storageClassName: rbd, resources: {requests: {storage: $2}}}
END
}

prepare() {
  pool=$1$BOOT
  ceph osd pool create "$pool" 4
  on-host rbd pool init "$pool"
  start_node
  kubectl delete storageclass rbd --ignore-not-found
}

kill_worker_under_writer() {
  start_writer "$1"
  kill -KILL "$(worker_pid)"
  wait_for eval 'nbd stats --interval 0 | grep "1 unplanned"'
  writer_moves
}

delete_claim_and_find_nothing() {
  kubectl delete pod reader
  kubectl delete pvc "$1"
  wait_for eval 'kubectl get pv -o name >volumes && [[ ! -s volumes ]]'
  wait_for is_tidy
  rbd ls "$pool" >images
  on-host rados -p "$pool" ls >objects
  [[ ! -s images && $(<objects) != *rbd_@(data|header|id)* && ! -d /sys/module/rbd ]]
}

test_a_claim_from_provisioning_to_deletion() {
  local pool mounts='{name: data, mountPath: /data}' volumes='{name: data, persistentVolumeClaim: {claimName: data}}'
  prepare files
  { class && claim data 10G Filesystem; } | apply
  pod writer "head -c 3M /dev/urandom | tee /case/early >/data/early; truncate -s 4M /data/file; sleep 3600" "$mounts" "$volumes"
  await pod/writer --for condition=Ready
  wait_for pgrep -xf "sleep 3600"
  nbd list-mapped | grep " $pool .*kubernetes-dynamic-pvc-"
  [[ $(</sys/block/nbd0/size) == $((9537 * 2048)) ]]
  grep "^/dev/nbd0 .* ext4 " /proc/mounts
  kill_worker_under_writer "$(pod_root)/data/file"

  kubectl patch pvc data --patch '{"spec": {"resources": {"requests": {"storage": "11Gi"}}}}'
  await pvc/data --for condition=FileSystemResizePending
  # The kubelet would look by itself within a minute.
  kubectl annotate pod writer resized=yes
  await pvc/data --for 'jsonpath={.status.capacity.storage}=11Gi'
  (($(df --output=size "$(pod_root)/data" | tail -1) > 10500 * 1024))
  writer_moves
  stop_writer

  kubectl delete pod writer
  wait_for is_tidy
  pod reader "cmp /case/early /data/early && cmp /case/model /data/file" "$mounts" "$volumes"
  await pod/reader --for 'jsonpath={.status.phase}=Succeeded'
  delete_claim_and_find_nothing data
}

test_a_raw_block_volume_from_our_provision() {
  local pool devices='{name: raw, devicePath: /raw}' volumes='{name: raw, persistentVolumeClaim: {claimName: raw}}'
  prepare raw
  { class && claim raw 8Mi Block; } >objects.yaml
  env -u CEPH_ARGS nbd provision -f objects.yaml | apply
  apply <objects.yaml
  pod writer "sleep 3600" "" "$volumes" "$devices"
  await pod/writer --for condition=Ready
  kill_worker_under_writer "$(pod_root)/raw"
  nbd stats --format prometheus | grep '^nbd_cache_info.*persistentvolumeclaim="raw",namespace="default",mode="writeback"'
  stop_writer
  # As Kubernetes has it now, the claim gets no second image.
  { class && kubectl get pvc raw -o yaml; } >bound.yaml
  refused "has its volume already" env -u CEPH_ARGS nbd provision -f bound.yaml

  kubectl delete pod writer
  wait_for is_tidy
  rbd export --no-progress "$pool/$(rbd ls "$pool")" - | cmp model
  pod reader "cmp /case/model /raw" "" "$volumes" "$devices"
  await pod/reader --for 'jsonpath={.status.phase}=Succeeded'
  delete_claim_and_find_nothing raw
}
