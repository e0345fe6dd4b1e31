apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ .Values.runtimeClass }}
handler: srt
scheduling:
  nodeSelector:
    srt.io/ready: "true"
