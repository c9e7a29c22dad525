{{- if .Values.monitoring.podMonitors }}
{{- include "elasticpd.requireKind" (dict "root" . "kind" "PodMonitor" "value" "podMonitors") }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.monitoringNamespace) }}
{{- fail "monitoring.podMonitors needs networkPolicy.monitoringNamespace, the namespace of Prometheus: the network policies would block its scrapes" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "elasticpd.monitoringMetadata" (dict "root" . "suffix" "operator") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "elasticpd.selector" . | nindent 6 }}
  podMetricsEndpoints:
  - port: metrics
    # A cluster's series keep its namespace, not the operator's.
    honorLabels: true
{{- range $component, $port := dict "router" "admin" "engine" "http" "endpoint" "admin" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "elasticpd.monitoringMetadata" (dict "root" $ "suffix" $component) | nindent 2 }}
spec:
  namespaceSelector:
    {{- if $.Values.watchNamespaces }}
    matchNames: {{ toJson $.Values.watchNamespaces }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: elasticpd
      elasticpd.dev/component: {{ $component }}
  podMetricsEndpoints:
  - port: {{ $port }}
    {{- /* `action` is stated because the CRD would add it, which Argo CD shows as a diff. */}}
    relabelings:
    {{- $owner := ternary "endpoint" "cluster" (eq $component "endpoint") }}
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_label_elasticpd_dev_{{ $owner }}]
      targetLabel: inference_{{ $owner }}
    {{- if eq $component "engine" }}
    {{- /* Not the duty: each change of it would restart all of the engine's series. */}}
    {{- range list "pool" "role" }}
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_label_elasticpd_dev_{{ . }}]
      targetLabel: {{ . }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
