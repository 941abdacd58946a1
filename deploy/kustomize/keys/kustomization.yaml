# Gives the model server agent.key, from the Secret kvguard-keys.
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
            volumes:
              - {name: kvguard-key, secret: {secretName: kvguard-keys, items: [{key: agent.key, path: agent.key}]}}
            containers:
              - name: modelserver
                env: [{name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}]
                volumeMounts: [{name: kvguard-key, mountPath: /kvguard, readOnly: true}]
  # By place, because a merge would replace the lists of a custom resource. The server is the first container.
  - target: {kind: DisaggregatedSet}
    patch: |-
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: {name: kvguard-key, mountPath: /kvguard, readOnly: true}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: {name: kvguard-key, secret: {secretName: kvguard-keys, items: [{key: agent.key, path: agent.key}]}}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: {name: kvguard-key, mountPath: /kvguard, readOnly: true}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: {name: kvguard-key, secret: {secretName: kvguard-keys, items: [{key: agent.key, path: agent.key}]}}
  - target: {kind: LeaderWorkerSet, labelSelector: "llm-d.ai/role in (prefill, decode)"}
    patch: |-
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: {name: kvguard-key, mountPath: /kvguard, readOnly: true}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: {name: kvguard-key, secret: {secretName: kvguard-keys, items: [{key: agent.key, path: agent.key}]}}
