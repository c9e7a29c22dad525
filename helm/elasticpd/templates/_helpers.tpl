{{- define "elasticpd.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{/* Cluster-scoped objects carry the namespace, so that releases do not collide. */}}
{{- define "elasticpd.globalName" -}}
{{ .Release.Namespace }}-{{ include "elasticpd.name" . }}
{{- end }}

{{- define "elasticpd.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* The network policies that the operator makes admit pods by the first two. */}}
{{- define "elasticpd.selector" -}}
app.kubernetes.io/name: elasticpd
app.kubernetes.io/component: operator
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "elasticpd.labels" -}}
{{ include "elasticpd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "elasticpd.subjects" -}}
- kind: ServiceAccount
  name: {{ include "elasticpd.name" . }}
  namespace: {{ .Release.Namespace }}
{{- end }}

{{/* What the operator may do wherever it runs clusters. It can read no Secret. */}}
{{- define "elasticpd.workloadRules" -}}
- apiGroups: [elasticpd.dev]
  resources: [inferenceclusters, inferenceendpoints]
  verbs: [get, list, watch]
- apiGroups: [elasticpd.dev]
  resources: [inferenceclusters/status, inferenceendpoints/status]
  verbs: [patch]
- apiGroups: [elasticpd.dev]
  resources: [inferencescales]
  verbs: [list, create, patch, delete]
- apiGroups: [elasticpd.dev]
  resources: [inferencescales/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods, services, serviceaccounts, configmaps]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
# An endpoint's routers and its clusters' share a key.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list, watch, create, delete]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [list, create, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies, ingresses]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [gateway.networking.k8s.io]
  resources: [httproutes]
  verbs: [get, list, create, patch, delete]
- apiGroups: [scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [get, list, create, patch, delete]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [get, list, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
