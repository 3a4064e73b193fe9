{{- if .Values.monitoring.prometheus }}
{{- $own := printf "namespace=%q, service=%q" .Release.Namespace (include "sandboxd.name" .) }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "sandboxd.name" . }}
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "sandboxd.selector" . | nindent 6 }}
  endpoints:
    - port: http
      authorization:
        credentials:
          name: {{ required "Prometheus needs monitoring.existingSecret" .Values.monitoring.existingSecret | quote }}
          key: api-key
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "sandboxd.name" . }}
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: sandboxd
      rules:
        - alert: SandboxdNodeDown
          expr: 'up{ {{- $own -}} } == 0'
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: A node does not answer.
        - alert: SandboxdNodeHasNoLease
          expr: 'sandboxd_has_lease{ {{- $own -}} } == 0'
          for: 0m
          labels: {severity: critical}
          annotations:
            summary: A node has lost touch with the database, so its sandboxes are frozen.
        - alert: SandboxdNearlyFull
          expr: 'avg(sandboxd_load_ratio{ {{- $own -}} }) > 0.85'
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The nodes are over 85% full. Add one.
        - alert: SandboxdRefusesStarts
          expr: 'sum by (limit) (increase(sandboxd_refused_total{ {{- $own -}}, limit=~"sandboxes|queued_starts|queue_seconds|memory_.*|disk_reserve_mib", limit!~".*_per_team"}[10m])) > 0'
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A limit of the nodes keeps refusing starts.
        - alert: SandboxdShortOfMemory
          expr: 'sandboxd_waiting_for_memory{ {{- $own -}} } > 0'
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Sandboxes wait for memory.
        - alert: SandboxdShortOfDisk
          expr: 'sandboxd_waiting_for_disk{ {{- $own -}} } > 0'
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Sandboxes wait for disk space.
        - alert: SandboxdUploadsStuck
          expr: 'sandboxd_awaiting_upload{ {{- $own -}} } > 0 and rate(sandboxd_uploaded_bytes_total{ {{- $own -}} }[5m]) == 0'
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: Snapshots do not reach the bucket, so they would be lost with their node.
{{- end }}
