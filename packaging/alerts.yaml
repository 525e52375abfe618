# Prometheus rules for the metrics of `nbd daemon`, scraped as the job `nbd`. docs/monitoring.md says what to do.
groups:
  - name: nbd
    rules:
      - alert: NbdDaemonDown
        expr: up{job="nbd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The nbd daemon on {{ $labels.instance }} does not answer. If it ran in a pod, the node's volumes wait.
      - alert: NbdFenced
        expr: nbd_fenced == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.image }} was taken by another client, and all I/O on {{ $labels.device }} fails."
      - alert: NbdFailing
        expr: nbd_failed == 1 unless nbd_fenced == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ $labels.image }} fail. `nbd stats` says why.
      - alert: NbdNoServer
        expr: nbd_up == 0 unless nbd_failed == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Nothing serves {{ $labels.image }} on {{ $labels.device }}.
      - alert: NbdWaiting
        # The cause may change while I/O goes on waiting.
        expr: max without (cause) (nbd_waiting{cause!~"cache-full|qos"}) == 1 and nbd_up == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: I/O for {{ $labels.image }} waits. `nbd stats` says why.
      - alert: NbdNoSupervisor
        expr: nbd_supervised == 0 and nbd_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The supervisor of {{ $labels.image }} on {{ $labels.device }} is gone.
      - alert: NbdWorkerKeepsDying
        expr: increase(nbd_restarts_total{kind="unplanned"}[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The worker of {{ $labels.image }} keeps dying. Its log may say why.
      - alert: NbdUnused
        expr: nbd_in_use == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Nothing uses {{ $labels.device }}, which keeps other nodes from {{ $labels.image }}.
