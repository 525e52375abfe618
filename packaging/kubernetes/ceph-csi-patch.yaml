# A strategic merge patch for the DaemonSet of ceph-csi's node plugin, which keeps its own image. The shim covers that
# image's rbd-nbd, and finds `nbd daemon` in the host's /run/nbd.
spec:
  template:
    spec:
      initContainers:
        - name: nbd-shim
          image: localhost/rados-nbd:0.1.0
          command: [cp, /usr/libexec/rados-nbd/shim, /shim/rbd-nbd]
          volumeMounts:
            - {name: nbd-shim, mountPath: /shim}
      containers:
        - name: csi-rbdplugin
          volumeMounts:
            - {name: nbd-shim, mountPath: /usr/bin/rbd-nbd, subPath: rbd-nbd, readOnly: true}
            - {name: nbd-state, mountPath: /run/nbd, mountPropagation: HostToContainer}
      volumes:
        - {name: nbd-shim, emptyDir: {}}
        - {name: nbd-state, hostPath: {path: /run/nbd, type: DirectoryOrCreate}}
