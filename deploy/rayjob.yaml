# A KubeRay job on 2 workers of 4 GPUs each. Set the image, the bucket and the service account, then:
#   kubectl apply -f deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: capture-train
spec:
  entrypoint: >-
    python /home/ray/train.py s3://BUCKET/runs/first
    --workers 2 --gpus-per-worker 4 --retries 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # Ray's head doesn't start without a token, and this has KubeRay make one
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps training off the head
      template:
        spec:
          serviceAccountName: capture # may read, write, list and delete under the bucket's runs/
          containers:
            - name: head
              image: REGISTRY/tf-capture
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: "4000000000" # holds the batches that are not yet in the bucket
        template:
          spec:
            serviceAccountName: capture
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: worker
                image: REGISTRY/tf-capture
                resources:
                  requests: { cpu: "16", memory: 64Gi, nvidia.com/gpu: 4 }
                  limits: { cpu: "16", memory: 64Gi, nvidia.com/gpu: 4 }
