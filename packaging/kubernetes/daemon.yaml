# `nbd daemon` on every node. docs/kubernetes.md has the steps.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nbd-daemon
  labels: {app: nbd-daemon}
spec:
  selector:
    matchLabels: {app: nbd-daemon}
  # A node's volumes pause while it has no daemon. So the old pod stays until the new one has its image and runs.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: nbd-daemon}
    spec:
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      tolerations:
        - operator: Exists
      containers:
        - name: daemon
          image: localhost/rados-nbd:0.1.0
          command: [nbd, daemon, --container]
          env:
            - {name: NBD_MEMORY_BUDGET, value: 512M}
            - {name: NBD_LISTEN, value: "127.0.0.1:9809"}
          securityContext: {privileged: true}
          # There is no limit and no liveness probe: each kill of this container pauses all volumes of its node.
          resources:
            requests: {cpu: 100m, memory: 768Mi}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9809, path: /healthz}
            timeoutSeconds: 10
            # In an upgrade the old pod answers, so this is what shows that the new one keeps running.
            # With `minReadySeconds` in its place, a node whose clock is ahead can stall the upgrade.
            initialDelaySeconds: 5
          volumeMounts:
            - {name: state, mountPath: /run/nbd, mountPropagation: HostToContainer}
            - {name: dev, mountPath: /dev}
            - {name: sys, mountPath: /sys}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            - {name: logs, mountPath: /var/log/ceph}
      volumes:
        - {name: state, hostPath: {path: /run/nbd, type: DirectoryOrCreate}}
        - {name: dev, hostPath: {path: /dev}}
        - {name: sys, hostPath: {path: /sys}}
        - {name: modules, hostPath: {path: /lib/modules}}
        - {name: logs, hostPath: {path: /var/log/ceph, type: DirectoryOrCreate}}
