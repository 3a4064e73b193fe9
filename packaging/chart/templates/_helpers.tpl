{{- define "sandboxd.name" -}}
{{ ternary .Release.Name (print .Release.Name "-sandboxd") (contains "sandboxd" .Release.Name) | trunc 48 | trimSuffix "-" }}
{{- end }}

{{- define "sandboxd.selector" -}}
app.kubernetes.io/name: sandboxd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sandboxd.labels" -}}
{{ include "sandboxd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "sandboxd.keySecret" -}}
{{ .Values.encryptionKey.existingSecret | default (print (include "sandboxd.name" .) "-key") }}
{{- end }}

{{/* Writes a table as TOML with dotted keys. Helm's toToml would write each integer as a float. */}}
{{- define "sandboxd.toml" -}}
{{- range $key, $value := .table }}
{{- $path := print $.prefix (toJson $key) }}
{{- if kindIs "map" $value }}
{{- include "sandboxd.toml" (dict "prefix" (print $path ".") "table" $value) }}
{{- else if not (kindIs "invalid" $value) }}
{{ $path }} = {{ include "sandboxd.tomlValue" $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "sandboxd.tomlValue" -}}
{{- if kindIs "map" . -}}
{ {{- range $index, $key := keys . | sortAlpha }}{{ if $index }},{{ end }} {{ toJson $key }} = {{ include "sandboxd.tomlValue" (get $ $key) }}{{ end }} }
{{- else if kindIs "slice" . -}}
[{{ range $index, $item := . }}{{ if $index }}, {{ end }}{{ include "sandboxd.tomlValue" $item }}{{ end }}]
{{- else -}}
{{ toJson . }}
{{- end }}
{{- end }}

{{- define "sandboxd.config" -}}
{{- $own := dict "listen" "0.0.0.0:3000" "data_dir" "/var/lib/sandboxd" "encryption_key_file" "/run/secrets/key/encryption-key" }}
{{- /* The probes and the Ingress use plain HTTP. */}}
{{- $_ := set $own "tls" (dict "allow_http" true) }}
{{- $_ := set $own "egress" (dict "deny" (concat (dig "egress" "deny" list .Values.config) .Values.closedRanges)) }}
{{- with .Values.domain }}{{ $_ := set $own "domain" . }}{{ end }}
{{- if .Values.cluster.enabled }}
{{- $_ := required "a cluster needs cluster.s3.bucket" .Values.cluster.s3.bucket }}
{{- $s3 := dict }}
{{- range $key, $value := .Values.cluster.s3 }}{{ if $value }}{{ $_ := set $s3 $key $value }}{{ end }}{{ end }}
{{- $_ := set $own "s3" $s3 }}
{{- $_ := set $own "cluster" (dict "last_upload_seconds" (div (mul .Values.terminationGracePeriodSeconds 2) 3)) }}
{{- $_ := set $own "database_url_file" "/run/secrets/cluster/database-url" }}
{{- if .Values.cluster.volumesClaim }}{{ $_ := set $own "volumes" (dict "folder" "/mnt/volumes") }}{{ end }}
{{- end }}
{{- include "sandboxd.toml" (dict "prefix" "" "table" (mergeOverwrite (deepCopy .Values.config) $own)) | trim }}
{{- end }}
