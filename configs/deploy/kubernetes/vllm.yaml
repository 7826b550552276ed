# Engines that use the node server of whichever node they land on. That server does their networking,
# so they need neither RDMA devices nor the host's network.
apiVersion: v1
kind: Service
metadata:
  name: engine # A Service named vllm would set VLLM_PORT in every pod, which vLLM reads.
spec:
  selector: {app: engine}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      automountServiceAccountToken: false
      # The preStop pause, --shutdown-timeout, and time for the last saves.
      terminationGracePeriodSeconds: 100
      securityContext:
        # Any UID will do, given the socket's group.
        runAsUser: 2000
        runAsNonRoot: true
        supplementalGroups: [10001]
      containers:
        - name: vllm
          image: kvpool-engine:0.2.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-8B
            - --shutdown-timeout=60
            - --kv-transfer-config
            - >-
              {"kv_connector": "KVPoolConnector", "kv_role": "kv_both", "kv_connector_extra_config":
              {"local": {"socket": "/run/kvpool/node.sock", "autostart": false}}}
          env:
            # The image has no account for this UID.
            - {name: HOME, value: /home/engine}
            - {name: USER, value: engine}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 8}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          ports:
            - {name: http, containerPort: 8000}
          # No probe asks about the pool: an engine serves without it.
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Time for the Service to stop sending requests.
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvpool, readOnly: true}
            - {name: home, mountPath: /home/engine}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: socket
          hostPath: {path: /run/kvpool, type: DirectoryOrCreate}
        - name: home
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
