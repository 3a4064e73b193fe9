{{- if and (not .Values.cluster.enabled) (or (gt (int .Values.replicas) 1) .Values.autoscaling.enabled) }}
{{- fail "more than one replica needs cluster.enabled, since each would be a service of its own" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "sandboxd.name" . }}
  labels:
    {{- include "sandboxd.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "sandboxd.name" . }}-nodes
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # A pod whose machine has gone must not hold up the others. An upgrade still takes one at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "sandboxd.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sandboxd.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "sandboxd.config" . | sha256sum }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "sandboxd.name" . }}
      # A Service named sandboxd would otherwise set variables that start with SANDBOXD_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if .Values.onePerMachine }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "sandboxd.selector" . | nindent 18 }}
      {{- end }}
      containers:
        - name: sandboxd
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [--log-format=json]
          securityContext:
            # It needs /dev/kvm, and builds a jail for each VM.
            privileged: true
          resources: {{ toJson .Values.resources }}
          ports:
            - name: http
              containerPort: 3000
          env:
            {{- if .Values.cluster.enabled }}
            - name: SANDBOXD_ADVERTISE
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            {{- range $variable, $key := dict "AWS_ACCESS_KEY_ID" "s3-access-key-id" "AWS_SECRET_ACCESS_KEY" "s3-secret-access-key" }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef:
                  name: {{ required "a cluster needs cluster.existingSecret" $.Values.cluster.existingSecret | quote }}
                  key: {{ $key }}
                  optional: true
            {{- end }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # The port opens when `base` is ready.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # /health fails while the database is down, and a restart then would cost every sandbox
          # its memory.
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          lifecycle:
            # Requests still arrive until the Service has dropped the pod.
            preStop:
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - {name: data, mountPath: /var/lib/sandboxd}
            - {name: config, mountPath: /etc/sandboxd, readOnly: true}
            - {name: key, mountPath: /run/secrets/key, readOnly: true}
            {{- if .Values.cluster.enabled }}
            - {name: cluster, mountPath: /run/secrets/cluster, readOnly: true}
            {{- if .Values.cluster.volumesClaim }}
            - {name: volumes, mountPath: /mnt/volumes}
            {{- end }}
            {{- end }}
      volumes:
        - name: config
          secret:
            secretName: {{ include "sandboxd.name" . }}-config
            defaultMode: 256
        - name: key
          secret:
            secretName: {{ include "sandboxd.keySecret" . | quote }}
            defaultMode: 256
        {{- if .Values.cluster.enabled }}
        - name: cluster
          secret:
            secretName: {{ .Values.cluster.existingSecret | quote }}
            defaultMode: 256
        {{- with .Values.cluster.volumesClaim }}
        - name: volumes
          persistentVolumeClaim:
            claimName: {{ quote . }}
        {{- end }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- if kindIs "string" .Values.persistence.storageClass }}
        storageClassName: {{ .Values.persistence.storageClass | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size | quote }}
