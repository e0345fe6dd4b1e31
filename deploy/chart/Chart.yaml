apiVersion: v2
name: srt-runtime
description: Holds Pods to a policy of what they may read, write and reach
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
