# A scheduler, three servers and four workers on Kubernetes 1.24 or later, on the pod network with the `udp` profile.
#
#   kubectl create secret generic tillite --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f kubernetes.yaml
#
# Change the images, the workers' command, the volumes and the counts (in the ConfigMap and in each Job).
# pmd-config/container/Containerfile builds the image of the servers and the scheduler, with `--target udp`.
# A NetworkPolicy must let the pods reach each other on TCP port 7470 and UDP port 4791.
#
# Each shard has a backup, so training goes on when a server's or the scheduler's pod is lost, and its replacement
# rejoins. A server whose pod is deleted first hands over its shards. After any other loss every process exits with an
# error, the Jobs replace the pods, and the job resumes from its last checkpoint. Deleting the scheduler's Job first
# saves one. To do without backups, set TILLITE_REPLICAS to "1".
#
# For the `mlx5` profile, patch this file with kubernetes-mlx5.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tillite
data:
  TILLITE_SCHEDULER: tillite-scheduler-0.tillite:7470
  TILLITE_SCHEDULER_PROCESS: "on"
  TILLITE_REPLICAS: "2"
  TILLITE_SERVERS: "3"
  TILLITE_WORKERS: "4"
  TILLITE_PROFILE: udp
  TILLITE_JOIN_TIMEOUT: 15m
  TILLITE_CHECKPOINT_DIR: /checkpoints/job
  TILLITE_CHECKPOINT_EVERY: 10m
---
# Gives the scheduler its name.
apiVersion: v1
kind: Service
metadata:
  name: tillite
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tillite
    app.kubernetes.io/component: scheduler
  ports:
    - name: scheduler
      port: 7470
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tillite-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tillite-scheduler
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimit: 20
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tillite
        app.kubernetes.io/component: scheduler
    spec:
      subdomain: tillite
      restartPolicy: Never
      automountServiceAccountToken: false
      # Variables named after a Service called tillite-something would be refused as misspelt settings.
      enableServiceLinks: false
      # Time for the checkpoint that SIGTERM asks for.
      terminationGracePeriodSeconds: 600
      # The job cannot survive losing the scheduler and a server together, so they share no host.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: tillite
                  app.kubernetes.io/component: server
      securityContext:
        fsGroup: 7470
      containers:
        - name: scheduler
          image: tillite-udp:0.1.0
          command: [tillite-server, --scheduler-only]
          envFrom:
            - configMapRef:
                name: tillite
          env:
            - name: TILLITE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: tillite
                  key: token
            # Its own name may not resolve yet, or may still be that of the pod it replaces.
            - name: TILLITE_SCHEDULER_LISTEN
              value: 0.0.0.0
          resources:
            limits:
              cpu: "1"
              memory: 1Gi
          securityContext:
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: checkpoints
              mountPath: /checkpoints
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: tillite-checkpoints
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tillite-server
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 60
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tillite
        app.kubernetes.io/component: server
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Time to hand over its shards after SIGTERM.
      terminationGracePeriodSeconds: 600
      # One server to a host, so that no host has both copies of a shard.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: tillite
                  app.kubernetes.io/component: server
      securityContext:
        fsGroup: 7470
      containers:
        - name: server
          image: tillite-udp:0.1.0
          command: [tillite-server]
          envFrom:
            - configMapRef:
                name: tillite
          env:
            - name: TILLITE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TILLITE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: tillite
                  key: token
          resources:
            limits:
              cpu: "2"
              memory: 4Gi
          securityContext:
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: checkpoints
              mountPath: /checkpoints
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: tillite-checkpoints
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tillite-worker
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 40
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tillite
        app.kubernetes.io/component: worker
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: worker
          # With tillite, your program and its data.
          image: my-training:1
          command: [tillite-train, --idx, /usr/share/datasets/fashion-mnist]
          envFrom:
            - configMapRef:
                name: tillite
          env:
            - name: TILLITE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TILLITE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: tillite
                  key: token
          resources:
            limits:
              cpu: "2"
              memory: 4Gi
          securityContext:
            capabilities:
              drop: [ALL]
