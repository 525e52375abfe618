# A strategic merge patch for ceph-csi's node plugin. Dirty pages then outlive its container, which allows write-back.
spec:
  template:
    spec:
      containers:
        - name: csi-rbdplugin
          env:
            - {name: NBD_STATE_DIR, value: /run/nbd}
          volumeMounts:
            - {name: nbd-state, mountPath: /run/nbd}
      volumes:
        - name: nbd-state
          hostPath: {path: /run/nbd, type: DirectoryOrCreate}
