# A class for ceph-csi whose volumes get nbd's cache. Fill in clusterID, the pool and the Secret.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: rbd-nbd
provisioner: rbd.csi.ceph.com
parameters:
  clusterID: CLUSTER-ID
  pool: rbd
  mounter: rbd-nbd
  # Without exclusive-lock there is neither write-back nor a read cache. For ReadWriteMany, use a class without it.
  imageFeatures: layering,exclusive-lock,object-map,fast-diff,deep-flatten
  csi.storage.k8s.io/fstype: ext4
  csi.storage.k8s.io/provisioner-secret-name: csi-rbd-secret
  csi.storage.k8s.io/provisioner-secret-namespace: default
  csi.storage.k8s.io/controller-expand-secret-name: csi-rbd-secret
  csi.storage.k8s.io/controller-expand-secret-namespace: default
  csi.storage.k8s.io/node-stage-secret-name: csi-rbd-secret
  csi.storage.k8s.io/node-stage-secret-namespace: default
allowVolumeExpansion: true
