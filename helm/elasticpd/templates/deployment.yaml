apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "elasticpd.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "elasticpd.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  revisionHistoryLimit: 2
  selector:
    matchLabels: {{- include "elasticpd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "elasticpd.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "elasticpd.name" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
      {{- range . }}
      - name: {{ . | quote }}
      {{- end }}
      {{- end }}
      {{- range $field, $value := pick .Values "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        # Without this, an upgrade counts the old pods and may put both new ones on one node.
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels: {{- include "elasticpd.selector" . | nindent 12 }}
      containers:
      - name: operator
        image: {{ include "elasticpd.image" . | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        command: [epd-operator]
        args:
        - --host=0.0.0.0
        - --namespace={{ .Release.Namespace }}
        - --log-level={{ .Values.logLevel }}
        - --router-image={{ include "elasticpd.image" . }}
        - --router-pull-policy={{ .Values.image.pullPolicy }}
        {{- range .Values.image.pullSecrets }}
        - --router-pull-secret={{ . }}
        {{- end }}
        {{- range .Values.watchNamespaces }}
        - --watch-namespace={{ . }}
        {{- end }}
        {{- if not .Values.networkPolicy.enabled }}
        - --no-network-policies
        {{- end }}
        {{- with .Values.networkPolicy.monitoringNamespace }}
        - --monitoring-namespace={{ . }}
        {{- end }}
        ports:
        - {name: metrics, containerPort: 8080}
        startupProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 300
        livenessProbe:
          httpGet: {path: /livez, port: metrics}
          timeoutSeconds: 5
          failureThreshold: 6
        resources: {{- toYaml .Values.resources | nindent 10 }}
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
