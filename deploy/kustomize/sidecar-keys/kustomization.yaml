# Gives the sidecar that key too. List it after `sidecar` and `keys`.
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
                env: [{name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}]
                volumeMounts: [{name: kvguard-key, mountPath: /kvguard, readOnly: true}]
  # By place, because a merge would replace the lists of a custom resource. The server is the first container.
  - target: {kind: DisaggregatedSet}
    patch: |-
      - {op: test, path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/name, value: kvguard}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/env/-
        value: {name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/volumeMounts/-
        value: {name: kvguard-key, mountPath: /kvguard, readOnly: true}
      - {op: test, path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/name, value: kvguard}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/env/-
        value: {name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/volumeMounts/-
        value: {name: kvguard-key, mountPath: /kvguard, readOnly: true}
  - target: {kind: LeaderWorkerSet, labelSelector: "llm-d.ai/role in (prefill, decode)"}
    patch: |-
      - {op: test, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/name, value: kvguard}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/env/-
        value: {name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/volumeMounts/-
        value: {name: kvguard-key, mountPath: /kvguard, readOnly: true}
