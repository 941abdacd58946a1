# Moves all reading of the cache into a container of its own, beside vLLM or SGLang. List it after `connector`,
# and give it your RDMA device. The server must run as root, or as the sidecar's user.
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
          metadata:
            labels: {kvguard/sidecar: "true"}
          spec:
            volumes: [{name: kvguard-socket, emptyDir: {}}]
            containers:
              - name: modelserver
                env: [{name: KVGUARD_SIDECAR, value: "true"}]
                volumeMounts: [{name: kvguard-socket, mountPath: /run/kvguard}]
              - name: kvguard
                image: kvguard-sidecar:0.2.0
                args: [sidecar, "--seals=tcp://$(POD_IP):9744", "--http=$(POD_IP):9745"]
                env:
                  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                ports:
                  - {name: kvguard-seals, containerPort: 9744}
                  - {name: kvguard-http, containerPort: 9745}
                # No readiness probe: it would take the model server out of service too.
                livenessProbe:
                  httpGet: {path: /healthz, port: kvguard-http}
                  initialDelaySeconds: 30
                  timeoutSeconds: 5
                  failureThreshold: 6
                volumeMounts: [{name: kvguard-socket, mountPath: /run/kvguard}]
                resources:
                  requests: {cpu: 500m, memory: 1Gi}
                  limits: {memory: 2Gi}
                securityContext:
                  runAsNonRoot: true
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities: {drop: [ALL]}
                  seccompProfile: {type: RuntimeDefault}
  # By place, because a merge would replace the lists of a custom resource. The server is the first container.
  - target: {kind: DisaggregatedSet}
    patch: |-
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/metadata/labels/kvguard~1sidecar
        value: "true"
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_SIDECAR, value: "true"}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: {name: kvguard-socket, mountPath: /run/kvguard}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: {name: kvguard-socket, emptyDir: {}}
      - op: add
        path: /spec/roles/0/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1
        value: &container
          name: kvguard
          image: kvguard-sidecar:0.2.0
          args: [sidecar, "--seals=tcp://$(POD_IP):9744", "--http=$(POD_IP):9745"]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: kvguard-seals, containerPort: 9744}
            - {name: kvguard-http, containerPort: 9745}
          # No readiness probe: it would take the model server out of service too.
          livenessProbe:
            httpGet: {path: /healthz, port: kvguard-http}
            initialDelaySeconds: 30
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts: [{name: kvguard-socket, mountPath: /run/kvguard}]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/metadata/labels/kvguard~1sidecar
        value: "true"
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_SIDECAR, value: "true"}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: {name: kvguard-socket, mountPath: /run/kvguard}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: {name: kvguard-socket, emptyDir: {}}
      - op: add
        path: /spec/roles/1/spec/leaderWorkerTemplate/workerTemplate/spec/containers/1
        value: *container
  - target: {kind: LeaderWorkerSet, labelSelector: "llm-d.ai/role in (prefill, decode)"}
    patch: |-
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/metadata/labels/kvguard~1sidecar
        value: "true"
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
        value: {name: KVGUARD_SIDECAR, value: "true"}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: {name: kvguard-socket, mountPath: /run/kvguard}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: {name: kvguard-socket, emptyDir: {}}
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/1
        value:
          name: kvguard
          image: kvguard-sidecar:0.2.0
          args: [sidecar, "--seals=tcp://$(POD_IP):9744", "--http=$(POD_IP):9745"]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: kvguard-seals, containerPort: 9744}
            - {name: kvguard-http, containerPort: 9745}
          # No readiness probe: it would take the model server out of service too.
          livenessProbe:
            httpGet: {path: /healthz, port: kvguard-http}
            initialDelaySeconds: 30
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts: [{name: kvguard-socket, mountPath: /run/kvguard}]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
