# For `promtool test rules`: each kind of trouble raises its own alert, and no other.
rule_files: [../packaging/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="nbd", instance="here"}', values: 1x60}
      - {series: 'up{job="nbd", instance="gone"}', values: 0x60}
      - {series: 'nbd_up{image="healthy"}', values: 1x60}
      - {series: 'nbd_failed{image="healthy"}', values: 0x60}
      - {series: 'nbd_supervised{image="healthy"}', values: 1x60}
      - {series: 'nbd_in_use{image="healthy"}', values: 1x40 0x20}
      - {series: 'nbd_waiting{image="healthy", cause="cache-full"}', values: 1x60}
      - {series: 'nbd_restarts_total{image="healthy", kind="planned"}', values: 0+1x60}
      - {series: 'nbd_up{image="fenced"}', values: 0x60}
      - {series: 'nbd_failed{image="fenced"}', values: 1x60}
      - {series: 'nbd_fenced{image="fenced"}', values: 1x60}
      - {series: 'nbd_supervised{image="fenced"}', values: 0x60}
      - {series: 'nbd_up{image="refused"}', values: 1x60}
      - {series: 'nbd_failed{image="refused"}', values: 1x60}
      - {series: 'nbd_fenced{image="refused"}', values: 0x60}
      - {series: 'nbd_up{image="dead"}', values: 0x60}
      - {series: 'nbd_failed{image="dead"}', values: 0x60}
      - {series: 'nbd_supervised{image="dead"}', values: 0x60}
      - {series: 'nbd_waiting{image="dead", cause="no-server"}', values: 1x60}
      - {series: 'nbd_up{image="stalled"}', values: 1x60}
      - {series: 'nbd_waiting{image="stalled", cause="store"}', values: 1x58 stale}
      - {series: 'nbd_waiting{image="stalled", cause="cluster"}', values: _x59 1x1}
      - {series: 'nbd_up{image="alone"}', values: 1x60}
      - {series: 'nbd_supervised{image="alone"}', values: 0x60}
      - {series: 'nbd_restarts_total{image="crashing", kind="unplanned"}', values: 0+1x60}
      - {series: 'nbd_in_use{image="forgotten"}', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname, image, instance) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {value: 1, labels: '{alertname="NbdDaemonDown", instance="gone"}'}
          - {value: 1, labels: '{alertname="NbdFenced", image="fenced"}'}
          - {value: 1, labels: '{alertname="NbdFailing", image="refused"}'}
          - {value: 1, labels: '{alertname="NbdNoServer", image="dead"}'}
          - {value: 1, labels: '{alertname="NbdWaiting", image="stalled"}'}
          - {value: 1, labels: '{alertname="NbdNoSupervisor", image="alone"}'}
          - {value: 1, labels: '{alertname="NbdWorkerKeepsDying", image="crashing"}'}
          - {value: 1, labels: '{alertname="NbdUnused", image="forgotten"}'}
