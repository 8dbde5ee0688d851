# A Ray cluster for KubeRay, with the store's settings. docs/containers.md explains it.
#   kubectl apply -f configs/kuberay/raycluster.yaml
#   kubectl exec HEAD_POD -c ray-head -- tqctl up --config /etc/tqctl/store.yaml
# Replace both images with yours. It needs ray[default], this package and your training code.

apiVersion: v1
kind: ConfigMap
metadata:
  name: tqctl
data:
  store.yaml: |
    ports: 20000-20019
    metrics:
      enabled: true
      port: 20000
    controller:
      state_dir: /var/lib/tqctl
    client:
      timeout: 300  # seconds without progress; longer than the slowest stage takes to make a batch
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: training
spec:
  rayVersion: "2.61.0"  # the one in your image
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 60
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # This keeps tasks off the head, and units too while there is a worker.
    template:
      spec:
        containers:
          - name: ray-head
            image: example.com/training:1
            resources:
              requests: {cpu: "4", memory: 32Gi}
              limits: {cpu: "4", memory: 32Gi}  # The controller may use 20% of this.
            volumeMounts:
              - {name: settings, mountPath: /etc/tqctl}
              - {name: state, mountPath: /var/lib/tqctl}
        volumes:
          - name: settings
            configMap: {name: tqctl}
          - name: state
            emptyDir: {}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2  # With two workers, each row has a copy on both.
      maxReplicas: 16
      rayStartParams: {}
      template:
        metadata:
          labels: {app: training-worker}
        spec:
          # The store takes each pod for a host. Two pods on one machine could hold both copies of a row.
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {app: training-worker}
          containers:
            - name: ray-worker
              image: example.com/training:1
              resources:
                requests: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}  # The units may use 40% of this memory.
              volumeMounts:
                - {name: state, mountPath: /var/lib/tqctl}
          volumes:
            - name: state
              emptyDir: {}
