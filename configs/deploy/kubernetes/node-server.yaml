# One node server on each GPU node: its own pool, and the memory that it lends to the cluster of master.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvpool-node
data:
  kvpool.yaml: |
    local:
      socket: /run/kvpool/node.sock
      autostart: false
      # The server's group may connect. Any client of the socket can read and change the whole pool.
      socket_mode: 660
      memory: 64GiB
      flush_timeout: 60s
      metrics_host: 0.0.0.0
      metrics_port: 9470
    mooncake:
      global_segment_size: 128GiB
      protocol: rdma
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvpool-node
spec:
  selector:
    matchLabels: {app: kvpool-node}
  updateStrategy:
    # No surge: a node has one socket, and the old server holds it until it has flushed.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app: kvpool-node}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9470"}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      # For the node's RDMA devices.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      # Longer than local.flush_timeout.
      terminationGracePeriodSeconds: 90
      securityContext:
        # Root, because the kubelet makes the hostPath root's, and other users do not keep IPC_LOCK.
        runAsUser: 0
        # The socket's group, which engines of any UID join.
        runAsGroup: 10001
      containers:
        - name: server
          image: kvpool-pool:0.2.0
          command: [kvpool, serve, --join, kvpool-master, -c, /etc/kvpool/kvpool.yaml]
          env:
            # The address for the other nodes. Under IPVS, the one that faces a Service is the Service's own.
            - name: MOONCAKE_REQUESTER_LOCAL_HOSTNAME
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          securityContext:
            allowPrivilegeEscalation: false
            # A pod cannot set a ulimit. IPC_LOCK lifts the one on the memory that RDMA locks.
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          resources:
            requests: {cpu: 4}
            limits:
              # local.memory, what it lends, and room for the index and for staging.
              memory: 200Gi
              # The name that your RDMA device plug-in gives.
              rdma/hca_shared_devices_a: 1
          ports:
            - {name: metrics, containerPort: 9470}
          # /health does not depend on the tiers, so an outage of the master restarts no node server.
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: settings, mountPath: /etc/kvpool, readOnly: true}
            - {name: socket, mountPath: /run/kvpool}
      volumes:
        - name: settings
          configMap: {name: kvpool-node}
        # The directory, not the socket: each new server makes a new socket.
        - name: socket
          hostPath: {path: /run/kvpool, type: DirectoryOrCreate}
