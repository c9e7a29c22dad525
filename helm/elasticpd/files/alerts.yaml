# A plain Prometheus rule file. Reasons are aggregated away, or each new one would restart `for`.
groups:
- name: elasticpd
  rules:
  # A first start is not ready either, for as long as the model loads, but nothing has failed.
  - alert: ElasticpdClusterDown
    expr: |
      max by (namespace, inference_cluster) (epd_operator_cluster_condition{condition="Ready", status="False"})
      and on (namespace, inference_cluster)
      epd_operator_cluster_condition{condition="Degraded", status="True"}
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.inference_cluster }} answers no request."
      description: "`kubectl describe ic` says what has failed."

  - alert: ElasticpdClusterDegraded
    expr: |
      max by (namespace, inference_cluster) (epd_operator_cluster_condition{condition="Degraded", status="True"})
      and on (namespace, inference_cluster)
      epd_operator_cluster_condition{condition="Ready", status="True"}
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.inference_cluster }} serves, but something has failed."
      description: "`kubectl describe ic` says what."

  - alert: ElasticpdEndpointDegraded
    expr: max by (namespace, inference_endpoint) (epd_operator_endpoint_condition{condition="Degraded", status="True"})
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "Something of the endpoint {{ $labels.namespace }}/{{ $labels.inference_endpoint }} has failed."
      description: "`kubectl describe ie` says what."

  # A client's own mistakes are on neither side of the ratio.
  - alert: ElasticpdRequestsFailing
    expr: |
      sum by (namespace, inference_cluster, inference_endpoint) (
        rate(epd_router_requests_total{outcome="error"}[5m])
        or rate(epd_router_requests_total{outcome="rejected", status=~"429|503"}[5m])
      )
      /
      sum by (namespace, inference_cluster, inference_endpoint) (
        rate(epd_router_requests_total{outcome!~"rejected|limited"}[5m])
        or rate(epd_router_requests_total{outcome="rejected", status=~"429|503"}[5m])
      )
      > 0.05
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.inference_cluster }}{{ $labels.inference_endpoint }} fails or turns away {{ $value | humanizePercentage }} of requests."
      description: "For 429 and 503, add engines. For errors, read the routers' logs."

  - alert: ElasticpdObjectivesMissed
    expr: |
      sum by (namespace, inference_cluster) (rate(epd_router_objective_met_total[5m]))
      /
      sum by (namespace, inference_cluster) (rate(epd_router_objective_requests_total[5m]))
      < 0.9
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.inference_cluster }} meets its objectives for {{ $value | humanizePercentage }} of requests."
      description: "`epd-lab diagnose --cluster` says what limits it."

  # Retries hide this from clients, and the pair gets no further request to fail.
  - alert: ElasticpdHandOffsFailing
    expr: max by (namespace, inference_cluster) (epd_router_pairs_set_aside) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.inference_cluster }} has engines that cannot transfer KV."
      description: "The routers' logs name the pairs. Check the network between them."

  - alert: ElasticpdKvMemoryShort
    expr: |
      sum by (namespace, inference_cluster, pool) (rate(vllm:num_preemptions_total{inference_cluster!=""}[5m]))
      /
      sum by (namespace, inference_cluster, pool) (rate(vllm:request_success_total{inference_cluster!=""}[5m]))
      > 0.02
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "Pool {{ $labels.pool }} of {{ $labels.namespace }}/{{ $labels.inference_cluster }} preempts requests for lack of KV memory."
      description: "Add engines, give each more GPUs, or use fp8 KV."

  - alert: ElasticpdRoutersNotScraped
    expr: |
      max by (namespace, inference_cluster) (epd_operator_cluster_condition{condition="RouterReady", status="True"})
      unless on (namespace, inference_cluster)
      epd_router_requests_in_flight
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "The routers of {{ $labels.namespace }}/{{ $labels.inference_cluster }} are not scraped, so their alerts cannot fire."
      description: "Check that the chart's networkPolicy.monitoringNamespace is the namespace of Prometheus."

  # The second half finds one release's operator gone while another's leads.
  - alert: ElasticpdOperatorDown
    expr: |
      absent(epd_operator_leader == 1)
      or (
        max by (namespace, inference_cluster) (epd_router_requests_in_flight{inference_cluster!=""})
        unless on (namespace, inference_cluster) epd_operator_cluster_condition
        and on () epd_operator_leader == 1
      )
    for: 15m
    labels: {severity: critical}
    annotations:
      summary: "No operator runs {{ with $labels.inference_cluster }}{{ $labels.namespace }}/{{ . }}{{ else }}any cluster{{ end }}."
      description: "Serving goes on, but nothing heals or scales. Look at the operator's pods."

  - alert: ElasticpdOperatorFailing
    expr: sum by (namespace) (rate(epd_operator_step_failures_total[5m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "The operator in {{ $labels.namespace }} keeps failing to reconcile a cluster."
      description: "Its log names the cluster and the error."

  - alert: ElasticpdTenantHasNoKey
    expr: max by (namespace, inference_cluster, inference_endpoint, tenant) (epd_router_tenant_keys) == 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "No key admits the tenant {{ $labels.tenant }} of {{ $labels.namespace }}/{{ $labels.inference_cluster }}{{ $labels.inference_endpoint }}."
      description: "Its Secret or the entry in it is missing or empty, or another tenant has the same key. The routers' log says which."
