{{- if not .Values.encryptionKey.existingSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "sandboxd.keySecret" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "sandboxd.keySecret" . }}
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
# Stored data is lost with this key. A tool that renders the chart without the cluster makes a new
# one each time, which this refuses.
immutable: true
data:
  encryption-key: {{ dig "data" "encryption-key" (randBytes 32 | sha256sum | b64enc) $earlier | quote }}
{{- end }}
