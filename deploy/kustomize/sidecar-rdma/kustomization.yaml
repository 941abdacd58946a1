# Lets the sidecar lock its staging memory, which RDMA needs. List it after `sidecar`.
# Kubernetes has no limit on locked memory to raise, and gives a capability only to root.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, labelSelector: "llm-d.ai/role in (prefill, decode)"}
    patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: modelserver
              - name: kvguard
                securityContext: {runAsUser: 0, runAsNonRoot: false, capabilities: {add: [IPC_LOCK]}}
  - target: {kind: DisaggregatedSet}
    patch: |-
      - {op: test, path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/name, value: kvguard}
      - op: replace
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/securityContext
        value:
          runAsUser: 0
          runAsNonRoot: false
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL], add: [IPC_LOCK]}
          seccompProfile: {type: RuntimeDefault}
      - {op: test, path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/name, value: kvguard}
      - op: replace
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/securityContext
        value:
          runAsUser: 0
          runAsNonRoot: false
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL], add: [IPC_LOCK]}
          seccompProfile: {type: RuntimeDefault}
  - target: {kind: LeaderWorkerSet, labelSelector: "llm-d.ai/role in (prefill, decode)"}
    patch: |-
      - {op: test, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/name, value: kvguard}
      - op: replace
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/securityContext
        value:
          runAsUser: 0
          runAsNonRoot: false
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL], add: [IPC_LOCK]}
          seccompProfile: {type: RuntimeDefault}
