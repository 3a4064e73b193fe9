{{- if .Values.ingress.enabled }}
{{- $domain := required "an Ingress needs domain" .Values.domain | splitList ":" | first }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "sandboxd.name" . }}
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
  {{- with .Values.ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  # API keys must not travel as plain text. With no tlsSecret, the controller's own certificate serves.
  tls:
    - hosts: ["*.{{ $domain }}"]
      {{- with .Values.ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: "*.{{ $domain }}"
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "sandboxd.name" . }}
                port:
                  name: http
{{- end }}
