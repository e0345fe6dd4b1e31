apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-runtime-class
spec:
  matchConstraints:
    namespaceSelector:
      # Any value counts, so that a misspelled one is not taken for none.
      matchExpressions:
        - { key: srt.io/sandbox, operator: Exists }
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }
  validations:
    - expression: object.spec.?runtimeClassName.orValue('') == '{{ .Values.runtimeClass }}'
      message: "this namespace takes only sandboxed Pods; set runtimeClassName: {{ .Values.runtimeClass }}"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-own-label
spec:
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE] }
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "srt.name" . }}'
  validations:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: an agent can change only its own node
    - expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        [object, oldObject].all(node, node.metadata.labels.all(key, key == 'srt.io/ready' ||
          object.metadata.labels[?key] == oldObject.metadata.labels[?key]))
      message: an agent can change only the label srt.io/ready
{{- range list "runtime-class" "own-label" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $.Release.Name }}-{{ . }}
spec:
  policyName: {{ $.Release.Name }}-{{ . }}
  validationActions: [Deny]
{{- end }}
