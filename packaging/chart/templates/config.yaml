# The settings may have passwords in them, as in a proxy's URL.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "sandboxd.name" . }}-config
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
stringData:
  config.toml: |
    {{- include "sandboxd.config" . | nindent 4 }}
