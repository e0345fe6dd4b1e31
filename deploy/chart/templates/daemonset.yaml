apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "srt.name" . }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: srt-node-agent
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metricsPort | quote }}
    spec:
      serviceAccountName: {{ include "srt.name" . }}
      priorityClassName: system-node-critical
      # The installer reaches the node through its first process.
      hostPID: true
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      initContainers:
        - name: install
          {{- include "srt.image" . | nindent 10 }}
          args:
            - install
            - --binary={{ .Values.binary }}
            - --containerd-config={{ .Values.containerdConfig }}
            {{- with .Values.restartCommand }}
            - {{ printf "--restart=%s" . | quote }}
            {{- end }}
          securityContext:
            privileged: true
      containers:
        - name: agent
          {{- include "srt.image" . | nindent 10 }}
          args: [run, "--metrics=[::]:{{ .Values.metricsPort }}"]
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          ports:
            - { name: metrics, containerPort: {{ .Values.metricsPort }} }
          readinessProbe:
            httpGet: { port: metrics, path: /metrics }
            periodSeconds: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: shared, mountPath: /run/srt-node }
      volumes:
        - name: shared
          hostPath: { path: /run/srt-node, type: DirectoryOrCreate }
