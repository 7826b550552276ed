# A Mooncake master, and the storage nodes whose memory outlasts a restart of the node servers.
# Mooncake has no authentication: keep its ports and its RDMA network to these pods.
apiVersion: v1
kind: Service
metadata:
  name: mooncake-master
spec:
  selector: {app: mooncake-master}
  ports:
    - {name: rpc, port: 50051}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mooncake-master
spec:
  replicas: 1
  # Two masters behind one Service would each know half of the objects.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: mooncake-master}
  template:
    metadata:
      labels: {app: mooncake-master}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9003"}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, runAsNonRoot: true}
      containers:
        - name: master
          image: kvpool-pool:0.1.0
          command: [mooncake_master, --rpc_port=50051, --metrics_port=9003]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 4}
            limits: {memory: 16Gi}
          ports:
            - {name: rpc, containerPort: 50051}
            - {name: metrics, containerPort: 9003}
          readinessProbe:
            tcpSocket: {port: rpc}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mooncake-storage
spec:
  selector:
    matchLabels: {app: mooncake-storage}
  template:
    metadata:
      labels: {app: mooncake-storage}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      # Other users do not keep IPC_LOCK.
      securityContext: {runAsUser: 0}
      containers:
        - name: storage
          image: kvpool-pool:0.1.0
          command:
            - mooncake_client
            - --host=$(POD_IP)
            - --port=50052
            - --master_server_address=mooncake-master:50051
            - --metadata_server=P2PHANDSHAKE
            - --protocol=rdma
            - --global_segment_size=128GB
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          resources:
            requests: {cpu: 2}
            limits:
              memory: 132Gi
              rdma/hca_shared_devices_a: 1
          ports:
            - {name: rpc, containerPort: 50052}
          readinessProbe:
            tcpSocket: {port: rpc}
