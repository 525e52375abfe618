# A strategic merge patch for ceph-csi's node plugin, in which OURS stands for the image from the Containerfile.
# Dirty pages then outlive the container, which allows write-back.
spec:
  template:
    spec:
      containers:
        - name: csi-rbdplugin
          image: OURS
          env:
            - {name: NBD_STATE_DIR, value: /run/nbd}
          volumeMounts:
            - {name: nbd-state, mountPath: /run/nbd}
      volumes:
        - name: nbd-state
          hostPath: {path: /run/nbd, type: DirectoryOrCreate}
