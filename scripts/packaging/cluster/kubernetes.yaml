# Three nodes on three machines. Clients connect to the service `leveret`. Set the image, then:
#
#   kubectl create secret generic leveret --from-literal=key=$(openssl rand -hex 32) --from-literal=password=…
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: leveret
spec:
  selector: { app: leveret }
  ports:
    - { name: amqp, port: 5672 }
    - { name: http, port: 15672 }
---
apiVersion: v1
kind: Service
metadata:
  name: leveret-nodes
spec:
  clusterIP: None
  # No node is ready before it has found the others.
  publishNotReadyAddresses: true
  selector: { app: leveret }
  ports:
    - { name: links, port: 25672 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leveret
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: leveret }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: leveret
spec:
  serviceName: leveret-nodes
  replicas: 3
  podManagementPolicy: Parallel
  # Time for a node's copies to catch up, before an update stops the next.
  minReadySeconds: 30
  selector:
    matchLabels: { app: leveret }
  template:
    metadata:
      labels: { app: leveret }
    spec:
      # Kubernetes would set LEVERET_PORT and others for the service.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app: leveret }
      containers:
        - name: leveret
          image: leveret
          env:
            - name: LEVERET_CLUSTER
              value: leveret-0=leveret-0.leveret-nodes:25672,leveret-1=leveret-1.leveret-nodes:25672,leveret-2=leveret-2.leveret-nodes:25672
            - { name: LEVERET_CLUSTER_KEY_FILE, value: /run/secrets/leveret/key }
            - { name: RABBITMQ_DEFAULT_USER, value: admin }
            - name: RABBITMQ_DEFAULT_PASS
              valueFrom:
                secretKeyRef: { name: leveret, key: password }
          ports:
            - { name: amqp, containerPort: 5672 }
            - { name: http, containerPort: 15672 }
            - { name: links, containerPort: 25672 }
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          # A node is live from its start, and ready only while it serves.
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/leveret }
            - { name: key, mountPath: /run/secrets/leveret, readOnly: true }
      volumes:
        - name: key
          secret:
            secretName: leveret
            items: [{ key: key, path: key }]
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
