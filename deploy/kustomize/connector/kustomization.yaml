# Guards llm-d's prefill and decode pods, whatever connector they have. Their image must have kvguard in it.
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
                env:
                  - {name: KVGUARD_ATTACH, value: "true"}
                  - {name: KVGUARD_COLLECTOR, value: "tcp://kvguard:9741"}
                  - {name: KVGUARD_WORKER, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                  - {name: KVGUARD_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  # By place, because a merge would replace the lists of a custom resource. The server is the first container.
  - target: {kind: DisaggregatedSet}
    patch: |-
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_ATTACH, value: "true"}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_COLLECTOR, value: "tcp://kvguard:9741"}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_WORKER, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_ATTACH, value: "true"}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_COLLECTOR, value: "tcp://kvguard:9741"}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_WORKER, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - target: {kind: LeaderWorkerSet, labelSelector: "llm-d.ai/role in (prefill, decode)"}
    patch: |-
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_ATTACH, value: "true"}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_COLLECTOR, value: "tcp://kvguard:9741"}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_WORKER, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
