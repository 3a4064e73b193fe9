image:
  # Where you have pushed the image that `./dev package` makes.
  repository: localhost/sandboxd
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each pod is one node. More than one need `cluster`.
replicas: 1

# The API is at api.<domain>, and sandboxes' ports are at <port>-<id>.<domain>.
domain: ""

# Any settings of config.toml, such as {base: {memory_mib: 1024}}. The chart sets those that it
# has values for.
config:
  # This fails on a machine with no /dev/kvm. "auto" would emulate there, which is for development.
  runtime: cloud-hypervisor

# Guests reach no private address. These are closed too: add the ranges of your Services, pods and
# machines that are public. The first is the one that GKE gives to Services.
closedRanges: [34.118.224.0/20]
# More variables for the daemon, such as https_proxy, in the form that a container takes.
env: []

cluster:
  enabled: false
  # The name of a Secret that has the key `database-url`. It may also have `s3-access-key-id` and
  # `s3-secret-access-key`; without those, the pod's own role is used.
  existingSecret: ""
  s3:
    bucket: ""
    endpoint: ""
    region: ""
  # A ReadWriteMany claim, which a cluster needs for volumes.
  volumesClaim: ""

encryptionKey:
  # The name of a Secret that has the key `encryption-key`. The default is one that the chart makes
  # at the first install, never changes, and leaves behind when it is uninstalled.
  existingSecret: ""

# Each node's data folder. A local SSD is best, and it must take O_DIRECT.
persistence:
  size: 200Gi
  # With null, the cluster's default class is used.
  storageClass: null

# These cover the daemon and all of its sandboxes. The daemon fits itself to the limit on memory.
resources:
  requests:
    cpu: 2
    memory: 8Gi
  limits:
    memory: 8Gi

# How long a pod gets to pause its sandboxes, and in a cluster to upload them. The uploads get
# two thirds of it.
terminationGracePeriodSeconds: 900

# Keeps the pods on different machines, so that a machine's failure takes one node.
onePerMachine: true
# Choose machines that have /dev/kvm.
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}

serviceAccount:
  annotations: {}

service:
  type: ClusterIP
  port: 3000
  annotations: {}

ingress:
  # It needs `domain`, and a certificate for *.<domain>.
  enabled: false
  className: ""
  tlsSecret: ""
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# It needs `cluster`, and an adapter that offers sandboxd_load_ratio as a custom metric.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetLoadPercent: 60

monitoring:
  # A ServiceMonitor and alerts, for the Prometheus Operator.
  prometheus: false
  # That needs the name of a Secret whose key `api-key` has an API key, best a read-only one.
  existingSecret: ""
  # A dashboard, for Grafana's sidecar.
  grafana: false
  labels: {}
