# Gives the model server the chart's control file, from the ConfigMap kvguard-controls.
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
              - {name: kvguard-controls, configMap: {name: kvguard-controls, optional: true}}
            containers:
              - name: modelserver
                env: [{name: KVGUARD_CONTROL_FILE, value: /kvguard-controls/controls}]
                volumeMounts: [{name: kvguard-controls, mountPath: /kvguard-controls, readOnly: true}]
  # By place, because a merge would replace the lists of a custom resource. The server is the first container.
  - target: {kind: DisaggregatedSet}
    patch: |-
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_CONTROL_FILE, value: /kvguard-controls/controls}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: {name: kvguard-controls, mountPath: /kvguard-controls, readOnly: true}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: {name: kvguard-controls, configMap: {name: kvguard-controls, optional: true}}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_CONTROL_FILE, value: /kvguard-controls/controls}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: {name: kvguard-controls, mountPath: /kvguard-controls, readOnly: true}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: {name: kvguard-controls, configMap: {name: kvguard-controls, optional: true}}
  - target: {kind: LeaderWorkerSet, labelSelector: "llm-d.ai/role in (prefill, decode)"}
    patch: |-
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_CONTROL_FILE, value: /kvguard-controls/controls}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: {name: kvguard-controls, mountPath: /kvguard-controls, readOnly: true}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: {name: kvguard-controls, configMap: {name: kvguard-controls, optional: true}}
