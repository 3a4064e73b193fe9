# sandboxd on one machine. docs/kubernetes.md explains it.
name: sandboxd
services:
  sandboxd:
    image: ${SANDBOXD_IMAGE:-localhost/sandboxd:0.1.0}
    # It needs /dev/kvm, and builds a jail for each VM.
    privileged: true
    ports:
      - 127.0.0.1:3000:3000
    configs:
      - source: settings
        target: /etc/sandboxd/config.toml
    volumes:
      - data:/var/lib/sandboxd
    ulimits:
      nofile: 1048576
    restart: unless-stopped
    # A stop pauses every sandbox first.
    stop_grace_period: 10m
configs:
  settings:
    content: |
      listen = "0.0.0.0:3000"
      # The port is published on the host's loopback alone.
      tls.allow_http = true
volumes:
  data:
