apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "srt.name" . }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "srt.name" . }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  - { apiGroups: [""], resources: [events], verbs: [create] }
  # An admission policy holds this to one label of its own node.
  - { apiGroups: [""], resources: [nodes], verbs: [patch] }
  - { apiGroups: [srt.io], resources: [sandboxpolicies, clustersandboxpolicies], verbs: [list, watch] }
  - { apiGroups: [srt.io], resources: [sandboxpolicies/status, clustersandboxpolicies/status], verbs: [patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "srt.name" . }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "srt.name" . }} }
subjects:
  - { kind: ServiceAccount, name: {{ include "srt.name" . }}, namespace: {{ .Release.Namespace }} }
---
# Whoever administers a namespace can write its policies.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-policy-admin
  labels:
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - { apiGroups: [srt.io], resources: [sandboxpolicies], verbs: [get, list, watch, create, update, patch, delete] }
