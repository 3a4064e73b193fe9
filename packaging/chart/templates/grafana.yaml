{{- if .Values.monitoring.grafana }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sandboxd.name" . }}-grafana
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
    grafana_dashboard: "1"
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  sandboxd.json: {{ .Files.Get "grafana.json" | quote }}
{{- end }}
