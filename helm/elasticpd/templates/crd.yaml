{{- /* A template, because Helm never upgrades what is in a chart's crds/ folder. */ -}}
{{- if .Values.crd.install }}
{{- range $path, $_ := .Files.Glob "files/inference*.yaml" }}
---
{{ $.Files.Get $path }}
{{- end }}
{{- end }}
