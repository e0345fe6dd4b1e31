# Before `helm uninstall` removes the agents, this has each of them clean its node.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "srt.hook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "srt.hook" . | nindent 2 }}
rules:
  - { apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ include "srt.name" . }}], verbs: [get, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "srt.hook" . | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-retire }
subjects:
  - { kind: ServiceAccount, name: {{ .Release.Name }}-retire, namespace: {{ .Release.Namespace }} }
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "srt.hook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  activeDeadlineSeconds: 280
  template:
    spec:
      serviceAccountName: {{ .Release.Name }}-retire
      restartPolicy: OnFailure
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: retire
          {{- include "srt.image" . | nindent 10 }}
          args: [retire, {{ include "srt.name" . }}]
