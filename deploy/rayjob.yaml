# werewolf-gpu on five nodes of eight GPUs, for KubeRay 1.6 or later.
# Set the image and the bucket, and make the secret:
#   kubectl create secret generic tiltyard --from-env-file=keys.env
# with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_DEFAULT_REGION and, if needed, HF_TOKEN.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: werewolf
spec:
  entrypoint: tiltyard train werewolf-gpu mirror=s3://my-bucket/werewolf cluster.wait_minutes=60
  # Each retry gets a new cluster, where the run resumes from its mirror.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: ray
              image: tiltyard
              env:
                - name: RAY_JOB_STOP_WAIT_TIME_S
                  value: "600"
              envFrom:
                - secretRef:
                    name: tiltyard
              resources:
                requests: { cpu: "8", memory: 32Gi, ephemeral-storage: 500Gi }
                limits: { memory: 32Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 5
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: tiltyard
                envFrom:
                  - secretRef:
                      name: tiltyard
                resources:
                  requests: { cpu: "48", memory: 512Gi, ephemeral-storage: 200Gi }
                  limits: { memory: 512Gi, nvidia.com/gpu: "8" }
