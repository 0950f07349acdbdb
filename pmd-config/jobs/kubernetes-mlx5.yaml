# Patches that move kubernetes.yaml to the `mlx5` profile. They have never run on a cluster. With both files in a folder:
#
#   printf 'resources: [kubernetes.yaml]\npatchesStrategicMerge: [kubernetes-mlx5.yaml]\n' >kustomization.yaml
#   kubectl apply -k .
#
# Each pod gets an SR-IOV virtual function as net1, from Multus and a device plugin that also mounts /dev/infiniband.
# Change the names of the network and of the resource to your cluster's. A macvlan interface or a subfunction will not
# do, as it has no PCI address; `hostNetwork: true` will. Build the servers' image without `--target`.
#
# Kubernetes gives added capabilities only to user 0. IPC_LOCK is there because a pod cannot raise its memory-lock limit.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tillite
data:
  TILLITE_PROFILE: mlx5
  TILLITE_INTERFACE: net1
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tillite-server
spec:
  template:
    metadata:
      annotations:
        k8s.v1.cni.cncf.io/networks: tillite-sriov
    spec:
      containers:
        - name: server
          image: tillite:0.1.0
          resources:
            limits:
              example.com/mlx5-vf: "1"
              hugepages-2Mi: 1Gi
          securityContext:
            runAsUser: 0
            capabilities:
              drop: [ALL]
              add: [NET_RAW, NET_ADMIN, IPC_LOCK]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tillite-worker
spec:
  template:
    metadata:
      annotations:
        k8s.v1.cni.cncf.io/networks: tillite-sriov
    spec:
      containers:
        - name: worker
          resources:
            limits:
              example.com/mlx5-vf: "1"
              hugepages-2Mi: 1Gi
          securityContext:
            runAsUser: 0
            capabilities:
              drop: [ALL]
              add: [NET_RAW, NET_ADMIN, IPC_LOCK]
