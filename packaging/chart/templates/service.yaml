apiVersion: v1
kind: Service
metadata:
  name: {{ include "sandboxd.name" . }}
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "sandboxd.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
---
# Gives each pod a name of its own.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sandboxd.name" . }}-nodes
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "sandboxd.selector" . | nindent 4 }}
  ports:
    - name: node
      port: 3000
      targetPort: http
