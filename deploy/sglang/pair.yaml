# A guarded pair of SGLang servers behind SGLang's own router. Only the image, the variables and the key are kvguard's.
# The Kustomize Components select by its role labels. docs/deploying.md says how to build the image and install the collector.
apiVersion: apps/v1
kind: Deployment
metadata: {name: sglang-prefill, labels: {llm-d.ai/role: prefill}}
spec:
  selector: {matchLabels: {app: sglang-prefill}}
  template:
    metadata: {labels: {app: sglang-prefill}}
    spec:
      containers:
        - name: modelserver
          image: sglang-kvguard:1.0.1
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=Qwen/Qwen3-0.6B
            - --host=0.0.0.0
            - --port=30000
            - --disaggregation-mode=prefill
            - --disaggregation-transfer-backend=nixl
          env:
            - {name: KVGUARD_ATTACH, value: "true"}
            - {name: KVGUARD_COLLECTOR, value: "tcp://kvguard:9741"}
            - {name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}
            - {name: KVGUARD_WORKER, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: KVGUARD_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          readinessProbe: {httpGet: {path: /health, port: 30000}, timeoutSeconds: 10}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: kvguard-key, mountPath: /kvguard, readOnly: true}]
      volumes:
        - {name: kvguard-key, secret: {secretName: kvguard-keys, items: [{key: agent.key, path: agent.key}]}}
---
apiVersion: v1
kind: Service
metadata: {name: sglang-prefill}
spec:
  clusterIP: None
  selector: {app: sglang-prefill}
  ports: [{name: http, port: 30000}, {name: bootstrap, port: 8998}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sglang-decode, labels: {llm-d.ai/role: decode}}
spec:
  selector: {matchLabels: {app: sglang-decode}}
  template:
    metadata: {labels: {app: sglang-decode}}
    spec:
      containers:
        - name: modelserver
          image: sglang-kvguard:1.0.1
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=Qwen/Qwen3-0.6B
            - --host=0.0.0.0
            - --port=30000
            - --disaggregation-mode=decode
            - --disaggregation-transfer-backend=nixl
          env:
            - {name: KVGUARD_ATTACH, value: "true"}
            - {name: KVGUARD_COLLECTOR, value: "tcp://kvguard:9741"}
            - {name: KVGUARD_KEY_FILE, value: /kvguard/agent.key}
            - {name: KVGUARD_WORKER, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: KVGUARD_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          readinessProbe: {httpGet: {path: /health, port: 30000}, timeoutSeconds: 10}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: kvguard-key, mountPath: /kvguard, readOnly: true}]
      volumes:
        - {name: kvguard-key, secret: {secretName: kvguard-keys, items: [{key: agent.key, path: agent.key}]}}
---
apiVersion: v1
kind: Service
metadata: {name: sglang-decode}
spec:
  clusterIP: None
  selector: {app: sglang-decode}
  ports: [{name: http, port: 30000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sglang-router}
spec:
  selector: {matchLabels: {app: sglang-router}}
  template:
    metadata: {labels: {app: sglang-router}}
    spec:
      containers:
        - name: router
          image: sglang-kvguard:1.0.1
          command: [python3, -m, sglang_router.launch_router]
          args: [--pd-disaggregation, --host, 0.0.0.0, --port, "8000",
                 --prefill, "http://sglang-prefill:30000", "8998", --decode, "http://sglang-decode:30000"]
---
apiVersion: v1
kind: Service
metadata: {name: sglang}
spec:
  selector: {app: sglang-router}
  ports: [{name: http, port: 8000}]
