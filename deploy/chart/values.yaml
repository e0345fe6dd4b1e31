# The image that hack/package builds. Without a tag, the chart's appVersion.
image:
  repository: localhost/srt-node-agent
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

runtimeClass: srt

# On each node.
binary: /usr/local/bin/srt-runtime
containerdConfig: /etc/containerd/config.toml
# The shell command that has the engine read its configuration again. Without one, systemctl does.
restartCommand: ""

# The nodes that get the runtime.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists

metricsPort: 9464
resources:
  requests: { cpu: 10m, memory: 32Mi }
  limits: { memory: 128Mi }
