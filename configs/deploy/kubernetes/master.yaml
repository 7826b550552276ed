# The cluster's master. It has no authentication: keep its ports to the node servers and Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: kvpool-master
spec:
  selector: {app: kvpool-master}
  ports:
    - {name: rpc, port: 50051}
    - {name: metrics, port: 9003}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvpool-master
spec:
  replicas: 1
  # Two masters behind one Service would each know half of the objects.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: kvpool-master}
  template:
    metadata:
      labels: {app: kvpool-master}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9003"}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, runAsNonRoot: true}
      containers:
        - name: master
          image: kvpool-pool:0.2.0
          command: [kvpool, master]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 4}
            limits: {memory: 16Gi}
          ports:
            - {name: rpc, containerPort: 50051}
            - {name: metrics, containerPort: 9003}
          # No liveness probe: the command itself restarts a master that hangs.
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
