# Generated from core/epd_core/resource by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceclusters.elasticpd.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: elasticpd.dev
  scope: Namespaced
  names:
    kind: InferenceCluster
    plural: inferenceclusters
    singular: inferencecluster
    shortNames:
    - ic
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Engines
      type: string
      jsonPath: .status.engines
    - name: Model
      type: string
      jsonPath: .spec.model.name
    - name: Served-As
      type: string
      jsonPath: .status.servedName
    - name: Health
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].reason
    - name: Progress
      type: string
      jsonPath: .status.conditions[?(@.type=="Progressing")].reason
    - name: Up-To-Date
      type: integer
      jsonPath: .status.upToDate
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: 'An OpenAI-compatible endpoint: pools of vLLM engines behind a cache-aware router.'
        required:
        - spec
        properties:
          spec:
            properties:
              model:
                properties:
                  name:
                    description: A Hugging Face id; the model's absolute path, such as /models/chat on
                      the cache volume; or an s3://, gs:// or az:// URI, from which every engine streams
                      the weights.
                    maxLength: 512
                    pattern: ^[^-\s]\S*$
                    type: string
                  revision:
                    maxLength: 512
                    pattern: ^[^-\s]\S*$
                    type: string
                    description: The commit, tag or branch to load. Pin a commit, so that all engines
                      load equal weights.
                  servedName:
                    maxLength: 512
                    pattern: ^[^-\s]\S*$
                    type: string
                    description: The name that clients send as `model`. Defaults to `name`.
                  tokenSecret:
                    properties:
                      name:
                        description: The name of a Secret in the cluster's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key within that Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: A Hugging Face token, for a gated or private model.
                  cache:
                    properties:
                      claimName:
                        description: The PersistentVolumeClaim that holds the model cache. It is mounted
                          at /models, and must be ReadWriteMany if engines run on several nodes.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                    required:
                    - claimName
                    type: object
                    description: A volume to which one Job downloads the model, and on which engines share
                      compiled code. Without it, every new engine downloads and compiles.
                  adapters:
                    description: LoRA adapters that every engine serves beside the model.
                    items:
                      properties:
                        name:
                          description: The name that clients send as `model` to get this adapter.
                          maxLength: 128
                          pattern: ^[A-Za-z0-9][-._/:A-Za-z0-9]*$
                          type: string
                        source:
                          description: A Hugging Face id, or the adapter's absolute path, such as /models/sql.
                          maxLength: 512
                          pattern: ^[^-=,\s][^=,\s]*$
                          type: string
                        revision:
                          maxLength: 512
                          pattern: ^[^-\s]\S*$
                          type: string
                          description: The commit, tag or branch to load. It needs spec.model.cache.
                      required:
                      - name
                      - source
                      type: object
                    maxItems: 64
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                required:
                - name
                type: object
                x-kubernetes-validations:
                - message: vLLM cannot choose an adapter's revision; set spec.model.cache to download
                    it
                  optionalOldSelf: true
                  rule: 'oldSelf.hasValue() && (has(self.adapters) ? has(oldSelf.value().adapters) &&
                    oldSelf.value().adapters == self.adapters : !has(oldSelf.value().adapters)) && (has(self.cache)
                    ? has(oldSelf.value().cache) && oldSelf.value().cache == self.cache : !has(oldSelf.value().cache))
                    || (has(self.cache) || !has(self.adapters) || self.adapters.all(a, !has(a.revision)))'
                - message: an adapter cannot have the name under which the model is served
                  optionalOldSelf: true
                  rule: 'oldSelf.hasValue() && (has(self.adapters) ? has(oldSelf.value().adapters) &&
                    oldSelf.value().adapters == self.adapters : !has(oldSelf.value().adapters)) && (has(self.name)
                    ? has(oldSelf.value().name) && oldSelf.value().name == self.name : !has(oldSelf.value().name))
                    && (has(self.servedName) ? has(oldSelf.value().servedName) && oldSelf.value().servedName
                    == self.servedName : !has(oldSelf.value().servedName)) || (!has(self.adapters) ||
                    self.adapters.all(a, a.name != (has(self.servedName) ? self.servedName : self.name)))'
                description: The model to serve.
              engine:
                properties:
                  image:
                    description: The vLLM image. The default is stored at creation, so an upgrade never
                      changes it.
                    maxLength: 512
                    pattern: ^[^-\s]\S*$
                    type: string
                    default: vllm/vllm-openai:v0.35.0
                  args:
                    description: More `vllm serve` arguments, one per item, such as --max-model-len=32768.
                    items:
                      maxLength: 4096
                      minLength: 1
                      type: string
                    maxItems: 128
                    type: array
                    x-kubernetes-validations:
                    - message: write a flag and its value as --flag=value, or as two items
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a.startsWith('-')
                        && !a.startsWith('- ') && a.matches('^[^=]* ')))
                    - message: the first item must be a flag; the model is spec.model.name
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (size(self) == 0 || self[0].startsWith('-'))
                    - message: the operator sets --model; set spec.model.name
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--model'
                        || a.startsWith('--model=') || a.startsWith('--model.')))
                    - message: the operator sets --revision; set spec.model.revision
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--revision'
                        || a.startsWith('--revision=') || a.startsWith('--revision.')))
                    - message: the operator sets --served-model-name; set spec.model.servedName
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--served-model-name'
                        || a.startsWith('--served-model-name=') || a.startsWith('--served-model-name.')
                        || a == '--served_model_name' || a.startsWith('--served_model_name=') || a.startsWith('--served_model_name.')))
                    - message: the operator sets --kv-transfer-config; set spec.kvTransfer
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--kv-transfer-config'
                        || a.startsWith('--kv-transfer-config=') || a.startsWith('--kv-transfer-config.')
                        || a == '--kv_transfer_config' || a.startsWith('--kv_transfer_config=') || a.startsWith('--kv_transfer_config.')))
                    - message: the operator sets --kv-events-config; the router needs the operator's value
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--kv-events-config'
                        || a.startsWith('--kv-events-config=') || a.startsWith('--kv-events-config.')
                        || a == '--kv_events_config' || a.startsWith('--kv_events_config=') || a.startsWith('--kv_events_config.')))
                    - message: the operator sets --shutdown-timeout; set spec.rollout.drainTimeout
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--shutdown-timeout'
                        || a.startsWith('--shutdown-timeout=') || a.startsWith('--shutdown-timeout.')
                        || a == '--shutdown_timeout' || a.startsWith('--shutdown_timeout=') || a.startsWith('--shutdown_timeout.')))
                    - message: the operator sets --api-key; set spec.router.apiKeySecret
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--api-key'
                        || a.startsWith('--api-key=') || a.startsWith('--api-key.') || a == '--api_key'
                        || a.startsWith('--api_key=') || a.startsWith('--api_key.')))
                    - message: the operator sets --host; the router needs the operator's value
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--host'
                        || a.startsWith('--host=') || a.startsWith('--host.')))
                    - message: the operator sets --port; the router needs the operator's value
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--port'
                        || a.startsWith('--port=') || a.startsWith('--port.')))
                    - message: the operator sets --nnodes; set the pool's nodes
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--nnodes'
                        || a.startsWith('--nnodes=') || a.startsWith('--nnodes.') || a == '-n' || a.startsWith('-n=')
                        || a.startsWith('-n.')))
                    - message: the operator sets --node-rank; set the pool's nodes
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--node-rank'
                        || a.startsWith('--node-rank=') || a.startsWith('--node-rank.') || a == '--node_rank'
                        || a.startsWith('--node_rank=') || a.startsWith('--node_rank.') || a == '-r' ||
                        a.startsWith('-r=') || a.startsWith('-r.')))
                    - message: the operator sets --master-addr; set the pool's nodes
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--master-addr'
                        || a.startsWith('--master-addr=') || a.startsWith('--master-addr.') || a == '--master_addr'
                        || a.startsWith('--master_addr=') || a.startsWith('--master_addr.')))
                    - message: the operator sets --lora-modules; set spec.model.adapters
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--lora-modules'
                        || a.startsWith('--lora-modules=') || a.startsWith('--lora-modules.') || a ==
                        '--lora_modules' || a.startsWith('--lora_modules=') || a.startsWith('--lora_modules.')))
                    - message: '--headless is not supported: a headless engine serves no requests'
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--headless'
                        || a.startsWith('--headless=') || a.startsWith('--headless.')))
                    - message: '--uds is not supported: the router reaches engines over TCP'
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--uds'
                        || a.startsWith('--uds=') || a.startsWith('--uds.')))
                    - message: '--ssl-certfile is not supported: the router speaks plain HTTP to engines'
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--ssl-certfile'
                        || a.startsWith('--ssl-certfile=') || a.startsWith('--ssl-certfile.') || a ==
                        '--ssl_certfile' || a.startsWith('--ssl_certfile=') || a.startsWith('--ssl_certfile.')))
                    - message: '--ssl-keyfile is not supported: the router speaks plain HTTP to engines'
                      optionalOldSelf: true
                      rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--ssl-keyfile'
                        || a.startsWith('--ssl-keyfile=') || a.startsWith('--ssl-keyfile.') || a == '--ssl_keyfile'
                        || a.startsWith('--ssl_keyfile=') || a.startsWith('--ssl_keyfile.')))
                  startupTimeout:
                    description: How long an engine may take to download and load the model before it
                      is restarted.
                    maxLength: 32
                    pattern: ^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time above 0 as 90s, 10m or 1h30m
                      rule: self.matches(r'^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$')
                    default: 30m
                  gpuResource:
                    description: The extended resource that `gpus` counts, such as huawei.com/Ascend910.
                    maxLength: 253
                    pattern: ^[-.a-z0-9]+/[-._A-Za-z0-9]+$
                    type: string
                    default: nvidia.com/gpu
                  deviceClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A DeviceClass, such as gpu.nvidia.com. With it, pods claim their GPUs
                      by DRA, which needs Kubernetes 1.34, and gpuResource only names the taint that they
                      tolerate.
                  podTemplate:
                    description: 'A pod template that is merged over each engine pod as Kubernetes merges:
                      containers, env and volumes by name. The container is named `engine`, and the /dev/shm
                      volume `shm`.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: Settings shared by all engines.
                default:
                  image: vllm/vllm-openai:v0.35.0
                  startupTimeout: 30m
                  gpuResource: nvidia.com/gpu
              pools:
                description: Groups of identical engines, in any mix of roles.
                items:
                  properties:
                    name:
                      description: The pool's name, which is unique within the cluster and part of its
                        pods' names.
                      maxLength: 24
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    role:
                      enum:
                      - prefill
                      - decode
                      - combined
                      type: string
                      description: prefill engines compute prompts, decode engines generate, and combined
                        engines do both.
                    replicas:
                      description: How many engines to run, or with `autoscale` or `scaledBy` to start
                        with. Changing it restarts none.
                      maximum: 1000
                      minimum: 0
                      type: integer
                      default: 1
                    autoscale:
                      properties:
                        min:
                          description: The fewest engines to run. With 0 in every pool, an idle cluster
                            stops, and a request wakes it.
                          maximum: 1000
                          minimum: 0
                          type: integer
                          default: 1
                        max:
                          description: The most engines to run.
                          maximum: 1000
                          minimum: 1
                          type: integer
                        schedules:
                          description: Windows in which `min` is higher. Where several are open, the highest
                            counts.
                          items:
                            properties:
                              cron:
                                description: When the window opens, in cron's five fields, such as "30
                                  7 * * 1-5". Allow for the time that an engine takes to start.
                                maxLength: 128
                                pattern: ^\S+( +\S+){4}$
                                type: string
                                x-kubernetes-validations:
                                - message: write five fields, as in 30 7 * * 1-5
                                  rule: self.matches(r'^\S+( +\S+){4}$')
                              duration:
                                description: How long the window stays open, in elapsed time, such as
                                  10h.
                                maxLength: 32
                                pattern: ^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$
                                type: string
                                x-kubernetes-validations:
                                - message: write a time above 0 as 90s, 10m or 1h30m
                                  rule: self.matches(r'^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$')
                              timeZone:
                                description: The IANA time zone of `cron`, such as Europe/Paris.
                                maxLength: 64
                                minLength: 1
                                type: string
                                default: UTC
                              min:
                                description: The fewest engines to run while the window is open, as far
                                  as maxGpus allows.
                                maximum: 1000
                                minimum: 1
                                type: integer
                            required:
                            - cron
                            - duration
                            - min
                            type: object
                          maxItems: 16
                          type: array
                      required:
                      - max
                      type: object
                      x-kubernetes-validations:
                      - message: min cannot be above max
                        rule: self.min <= self.max
                      - message: a schedule's min cannot be above max
                        rule: '!has(self.schedules) || self.schedules.all(s, s.min <= self.max)'
                      description: With this, the operator sizes the pool to the traffic and spec.slo.
                    scaledBy:
                      type: string
                      description: With `external`, the pool has the size of the InferenceScale named
                        CLUSTER-POOL, which the operator creates for kubectl scale, an HPA or KEDA.
                      enum:
                      - external
                    gpus:
                      maximum: 64
                      minimum: 0
                      type: integer
                      description: The number of GPUs in each pod, which sets tensor parallelism. It defaults
                        to what the parallelism arguments need, or else 1. Use 0 for a CPU image.
                    nodes:
                      description: The number of pods in each engine, each on a node of its own. Raise
                        it for a model that one node cannot hold.
                      maximum: 64
                      minimum: 1
                      type: integer
                      default: 1
                    dataParallel:
                      maximum: 160
                      minimum: 1
                      type: integer
                      description: The number of data-parallel ranks in each engine, spread evenly over
                        its pods. Each rank has its own cache, and the router chooses among them. Defaults
                        to --data-parallel-size, or 1.
                    args:
                      description: Arguments for this pool alone, placed after spec.engine.args.
                      items:
                        maxLength: 4096
                        minLength: 1
                        type: string
                      maxItems: 128
                      type: array
                      x-kubernetes-validations:
                      - message: write a flag and its value as --flag=value, or as two items
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a.startsWith('-')
                          && !a.startsWith('- ') && a.matches('^[^=]* ')))
                      - message: the first item must be a flag; the model is spec.model.name
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (size(self) == 0 || self[0].startsWith('-'))
                      - message: the operator sets --model; set spec.model.name
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--model'
                          || a.startsWith('--model=') || a.startsWith('--model.')))
                      - message: the operator sets --revision; set spec.model.revision
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--revision'
                          || a.startsWith('--revision=') || a.startsWith('--revision.')))
                      - message: the operator sets --served-model-name; set spec.model.servedName
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--served-model-name'
                          || a.startsWith('--served-model-name=') || a.startsWith('--served-model-name.')
                          || a == '--served_model_name' || a.startsWith('--served_model_name=') || a.startsWith('--served_model_name.')))
                      - message: the operator sets --kv-transfer-config; set spec.kvTransfer
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--kv-transfer-config'
                          || a.startsWith('--kv-transfer-config=') || a.startsWith('--kv-transfer-config.')
                          || a == '--kv_transfer_config' || a.startsWith('--kv_transfer_config=') || a.startsWith('--kv_transfer_config.')))
                      - message: the operator sets --kv-events-config; the router needs the operator's
                          value
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--kv-events-config'
                          || a.startsWith('--kv-events-config=') || a.startsWith('--kv-events-config.')
                          || a == '--kv_events_config' || a.startsWith('--kv_events_config=') || a.startsWith('--kv_events_config.')))
                      - message: the operator sets --shutdown-timeout; set spec.rollout.drainTimeout
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--shutdown-timeout'
                          || a.startsWith('--shutdown-timeout=') || a.startsWith('--shutdown-timeout.')
                          || a == '--shutdown_timeout' || a.startsWith('--shutdown_timeout=') || a.startsWith('--shutdown_timeout.')))
                      - message: the operator sets --api-key; set spec.router.apiKeySecret
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--api-key'
                          || a.startsWith('--api-key=') || a.startsWith('--api-key.') || a == '--api_key'
                          || a.startsWith('--api_key=') || a.startsWith('--api_key.')))
                      - message: the operator sets --host; the router needs the operator's value
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--host'
                          || a.startsWith('--host=') || a.startsWith('--host.')))
                      - message: the operator sets --port; the router needs the operator's value
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--port'
                          || a.startsWith('--port=') || a.startsWith('--port.')))
                      - message: the operator sets --nnodes; set the pool's nodes
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--nnodes'
                          || a.startsWith('--nnodes=') || a.startsWith('--nnodes.') || a == '-n' || a.startsWith('-n=')
                          || a.startsWith('-n.')))
                      - message: the operator sets --node-rank; set the pool's nodes
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--node-rank'
                          || a.startsWith('--node-rank=') || a.startsWith('--node-rank.') || a == '--node_rank'
                          || a.startsWith('--node_rank=') || a.startsWith('--node_rank.') || a == '-r'
                          || a.startsWith('-r=') || a.startsWith('-r.')))
                      - message: the operator sets --master-addr; set the pool's nodes
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--master-addr'
                          || a.startsWith('--master-addr=') || a.startsWith('--master-addr.') || a ==
                          '--master_addr' || a.startsWith('--master_addr=') || a.startsWith('--master_addr.')))
                      - message: the operator sets --lora-modules; set spec.model.adapters
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--lora-modules'
                          || a.startsWith('--lora-modules=') || a.startsWith('--lora-modules.') || a ==
                          '--lora_modules' || a.startsWith('--lora_modules=') || a.startsWith('--lora_modules.')))
                      - message: '--headless is not supported: a headless engine serves no requests'
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--headless'
                          || a.startsWith('--headless=') || a.startsWith('--headless.')))
                      - message: '--uds is not supported: the router reaches engines over TCP'
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--uds'
                          || a.startsWith('--uds=') || a.startsWith('--uds.')))
                      - message: '--ssl-certfile is not supported: the router speaks plain HTTP to engines'
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--ssl-certfile'
                          || a.startsWith('--ssl-certfile=') || a.startsWith('--ssl-certfile.') || a ==
                          '--ssl_certfile' || a.startsWith('--ssl_certfile=') || a.startsWith('--ssl_certfile.')))
                      - message: '--ssl-keyfile is not supported: the router speaks plain HTTP to engines'
                        optionalOldSelf: true
                        rule: oldSelf.hasValue() && oldSelf.value() == self || (!self.exists(a, a == '--ssl-keyfile'
                          || a.startsWith('--ssl-keyfile=') || a.startsWith('--ssl-keyfile.') || a ==
                          '--ssl_keyfile' || a.startsWith('--ssl_keyfile=') || a.startsWith('--ssl_keyfile.')))
                    podTemplate:
                      description: A pod template that is merged after spec.engine.podTemplate, for this
                        pool alone.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  - role
                  type: object
                  x-kubernetes-validations:
                  - message: a pool has either autoscale or scaledBy
                    rule: '!has(self.scaledBy) || !has(self.autoscale)'
                maxItems: 16
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              kvTransfer:
                properties:
                  connector:
                    enum:
                    - nixl
                    - mooncake
                    - none
                    type: string
                    description: How KV moves between engines. It defaults to nixl, or to none for a lone
                      combined engine and for combined engines whose settings rule nixl out.
                  rdmaResource:
                    maxLength: 253
                    pattern: ^[-.a-z0-9]+/[-._A-Za-z0-9]+$
                    type: string
                    description: The RDMA device's extended resource, such as rdma/ib or vpc.amazonaws.com/efa.
                      Engines get it with IPC_LOCK. Without it, transfers may fall back to TCP.
                  rdmaDevices:
                    maximum: 64
                    minimum: 1
                    type: integer
                    description: How many of rdmaResource each pod gets. It defaults to 1, which is one
                      network card where the device plugin hands out whole cards, as for EFA and SR-IOV.
                  config:
                    description: 'Settings that are merged over the connector''s kv_connector_extra_config,
                      such as `backends: [LIBFABRIC]` for EFA.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - message: rdmaDevices needs rdmaResource
                  rule: '!has(self.rdmaDevices) || has(self.rdmaResource)'
                - message: config has no use when connector is none
                  rule: '!has(self.config) || !has(self.connector) || self.connector != ''none'''
                description: How a prefill engine hands a request's KV cache to a decode engine.
                default: {}
              kvStore:
                properties:
                  cpu:
                    properties:
                      size:
                        description: Host memory for each engine, such as 200Gi. The tier holds a copy
                          of the GPU's cache too, so it adds hits only as far as it is larger than that.
                        maxLength: 32
                        pattern: ^[1-9][0-9]{0,5}(\.[0-9]{1,3})?[MGT]i?$
                        type: string
                        x-kubernetes-validations:
                        - message: write a size as 512Mi, 200Gi or 1.5Ti
                          rule: self.matches(r'^[1-9][0-9]{0,5}(\.[0-9]{1,3})?[MGT]i?$')
                    required:
                    - size
                    type: object
                    description: A cache tier in host memory, from which an engine loads what its GPU
                      has evicted.
                  ucm:
                    properties:
                      claimName:
                        description: A ReadWriteMany PersistentVolumeClaim for KV blocks, mounted at /kv-store.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      config:
                        description: Settings that are merged over the generated ucm_connector_config,
                          such as cache_buffer_capacity_gb.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - claimName
                    type: object
                    description: Unified Cache Manager, which the image must contain. Precheck measures
                      its volume.
                type: object
                description: Where KV blocks are kept beyond an engine's GPU memory.
                default: {}
              slo:
                properties:
                  ttft:
                    pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)m?s$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time above 0 as 25ms or 1.5s
                      rule: self.matches(r'^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)m?s$')
                    description: The longest acceptable time to a request's first token, such as 2s.
                  ttftPer1kTokens:
                    pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)m?s$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time above 0 as 25ms or 1.5s
                      rule: self.matches(r'^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)m?s$')
                    description: The time that is added to `ttft` for each 1,000 tokens of the prompt,
                      such as 200ms.
                  tpot:
                    pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)m?s$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time above 0 as 25ms or 1.5s
                      rule: self.matches(r'^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)m?s$')
                    description: The longest acceptable mean time between an answer's tokens, such as
                      50ms.
                  maxStall:
                    pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)m?s$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time above 0 as 25ms or 1.5s
                      rule: self.matches(r'^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)m?s$')
                    description: The longest acceptable pause inside a streamed answer, such as 500ms.
                type: object
                description: What a request must meet. Placement, duties and autoscaling all aim at it.
              maxGpus:
                minimum: 0
                type: integer
                description: 'The most GPUs that the cluster''s pods may hold: draining, surge and precheck
                  pods too.'
              router:
                properties:
                  replicas:
                    description: How many routers to run. They spread over nodes where they can.
                    maximum: 32
                    minimum: 1
                    type: integer
                    default: 2
                  policy:
                    description: How requests are placed. The others are baselines to compare elastic
                      with.
                    enum:
                    - elastic
                    - deadline
                    - least-work
                    - lmetric
                    - sticky
                    - threshold
                    - round-robin
                    type: string
                    default: elastic
                  profile:
                    maxLength: 512
                    pattern: ^[^-\s]\S*$
                    type: string
                    description: 'The profile from which the elastic policy''s predictions start: a shipped
                      name, or the path of a file that podTemplate mounts. The router corrects them as
                      it serves.'
                  tuning:
                    properties:
                      maxHold:
                        pattern: ^(0|[1-9][0-9]{0,5})(\.[0-9]+)?m?s$
                        type: string
                        x-kubernetes-validations:
                        - message: write a time as 0s, 25ms or 1.5s
                          rule: self.matches(r'^(0|[1-9][0-9]{0,5})(\.[0-9]+)?m?s$')
                        description: How long elastic or deadline holds a request for a better engine;
                          0s is never. While no engine has room, elastic holds it up to the queue timeout.
                          Defaults to 20s.
                      overloadFactor:
                        minimum: 1
                        type: number
                        description: Affinity is given up on an engine with this many times the mean load.
                          Defaults to 2.
                      heavyThreshold:
                        minimum: 1
                        type: integer
                        description: The fewest uncached tokens that the threshold policy offloads. Defaults
                          to 20000.
                      cacheGateRatio:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: The share of a prompt that must be cached for the threshold policy
                          to offload; 0 is any. Defaults to 0.3.
                      maxOffloadInflight:
                        minimum: 0
                        type: integer
                        description: The most offloads that the threshold policy has under way in all.
                          Defaults to 4.
                      maxEngineOffloads:
                        minimum: 1
                        type: integer
                        description: The most offloads that the threshold policy has under way on one
                          engine. Defaults to 2.
                      offloadPenalty:
                        minimum: 0
                        type: number
                        description: The share that the threshold policy adds to an engine's cost for
                          each offload on it. Defaults to 0.5.
                    type: object
                    description: Settings of single policies. The defaults are meant to be left alone.
                  queueTimeout:
                    maxLength: 32
                    pattern: ^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time above 0 as 90s, 10m or 1h30m
                      rule: self.matches(r'^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$')
                    description: How long a request may wait for an engine before it gets Retry-After.
                      Set it above the model's load time if a request should outlast a wake from zero.
                  idleTimeout:
                    maxLength: 32
                    pattern: ^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time above 0 as 90s, 10m or 1h30m
                      rule: self.matches(r'^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$')
                    description: How long a request may be silent while its engine shows no progress.
                      Defaults to 60s.
                  resume:
                    description: Whether a stream continues on another engine when its own fails or drains.
                    type: boolean
                    default: true
                  disaggregate:
                    description: 'When to split a request between two engines: where it should pay, wherever
                      it can be done, or never.'
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                    default: auto
                  apiKeySecret:
                    properties:
                      name:
                        description: The name of a Secret in the cluster's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key within that Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: API keys that clients must send, one a line. Edits to the Secret need
                      no restart.
                  tenants:
                    description: Named holders of keys, each with a share of the engines and limits of
                      its own. The keys of apiKeySecret then belong to the tenant `default`.
                    items:
                      properties:
                        name:
                          description: The tenant's name in metrics and the request log.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        keySecret:
                          properties:
                            name:
                              description: The name of a Secret in the cluster's namespace.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                            key:
                              description: The key within that Secret.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                          required:
                          - name
                          - key
                          type: object
                          description: The tenant's API keys, one a line. While the Secret is missing,
                            the tenant has none.
                        weight:
                          description: Tenants of one priority that compete share engine time in this
                            proportion.
                          maximum: 1000
                          minimum: 1
                          type: integer
                          default: 1
                        priority:
                          description: The tenant's class. A lower number goes first, and may pause the
                            streams of a higher.
                          maximum: 1000
                          minimum: -1000
                          type: integer
                          default: 0
                        tokensPerMinute:
                          maximum: 2000000000
                          minimum: 1
                          type: integer
                          description: The most prompt and output tokens a minute, over all routers. Defaults
                            to no limit.
                        maxConcurrent:
                          maximum: 2000000000
                          minimum: 1
                          type: integer
                          description: The most requests that wait or run, over all routers. Defaults
                            to no limit.
                        isolateCache:
                          description: Whether the tenant's prompts are cached apart, so that no other
                            can tell what it sent.
                          type: boolean
                          default: false
                      required:
                      - name
                      - keySecret
                      type: object
                    maxItems: 1000
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  tokenizer:
                    maxLength: 512
                    pattern: ^[^-\s]\S*$
                    type: string
                    description: A Hugging Face id for the router's tokenizer. Defaults to the model's
                      own.
                  requestLog:
                    description: Whether routers write each request's timing and placement, never its
                      prompt, to standard output as JSON.
                    type: boolean
                    default: false
                  tracing:
                    properties:
                      endpoint:
                        description: A collector that takes OTLP over HTTP, such as http://collector:4318.
                        maxLength: 512
                        pattern: ^https?://([-._A-Za-z0-9]+|\[[0-9A-Fa-f:]+\])(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(/[-._~/A-Za-z0-9]*)?$
                        type: string
                        x-kubernetes-validations:
                        - message: write a URL as http://host:4318, with no user or query
                          rule: self.matches(r'^https?://([-._A-Za-z0-9]+|\[[0-9A-Fa-f:]+\])(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(/[-._~/A-Za-z0-9]*)?$')
                      sampleRatio:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: The share of requests without a traceparent that are traced. Defaults
                          to 1.
                    required:
                    - endpoint
                    type: object
                    description: Where routers send OpenTelemetry spans. Without it they make none.
                  service:
                    properties:
                      type:
                        description: The Service's type.
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                        default: ClusterIP
                      annotations:
                        description: Annotations for the Service, such as a cloud load balancer's.
                        type: object
                        additionalProperties:
                          type: string
                    type: object
                    description: The routers' Service.
                    default:
                      type: ClusterIP
                  ingress:
                    properties:
                      host:
                        description: The host name that clients use.
                        maxLength: 253
                        pattern: ^(\*\.)?[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      className:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The IngressClass. Defaults to the Kubernetes cluster's default.
                      tlsSecret:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: A Secret with the host's certificate. Without it, clients speak plain
                          HTTP.
                      annotations:
                        description: Annotations for the Ingress. They add to or replace those that allow
                          long requests.
                        type: object
                        additionalProperties:
                          type: string
                    required:
                    - host
                    type: object
                    description: An Ingress to the routers, with timeouts that suit long answers.
                  httpRoute:
                    properties:
                      gateway:
                        properties:
                          name:
                            description: The Gateway's name.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                            type: string
                          namespace:
                            maxLength: 253
                            pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                            type: string
                            description: The Gateway's namespace. Defaults to the cluster's.
                          sectionName:
                            maxLength: 253
                            pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                            type: string
                            description: One listener of the Gateway. Defaults to all that allow the route.
                        required:
                        - name
                        type: object
                        description: The Gateway to attach to.
                      hostnames:
                        description: The host names that clients use. Defaults to the listener's.
                        items:
                          maxLength: 253
                          pattern: ^(\*\.)?[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                        maxItems: 16
                        type: array
                    required:
                    - gateway
                    type: object
                    description: A Gateway API HTTPRoute to the routers, with no limit on a stream's length.
                  podTemplate:
                    description: A pod template that is merged over each router pod. The container is
                      named `router`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - message: profile must be one of a100-llama2-70b, h100-llama2-70b, h100-qwen3-32b, h20-qwen3-30b,
                    or the path of a file that the router's podTemplate mounts
                  optionalOldSelf: true
                  rule: 'oldSelf.hasValue() && (has(self.profile) ? has(oldSelf.value().profile) && oldSelf.value().profile
                    == self.profile : !has(oldSelf.value().profile)) || (!has(self.profile) || self.profile
                    in [''a100-llama2-70b'', ''h100-llama2-70b'', ''h100-qwen3-32b'', ''h20-qwen3-30b'']
                    || has(self.podTemplate) && self.profile.matches(''/|[.]json$''))'
                description: The routers that clients connect to. Changing these restarts no engine.
                default:
                  replicas: 2
                  policy: elastic
                  resume: true
                  disaggregate: auto
                  requestLog: false
                  service:
                    type: ClusterIP
              rollout:
                properties:
                  maxSurge:
                    description: Extra engines that a pool may run during a rollout. Each needs spare
                      GPUs.
                    maximum: 1000
                    minimum: 0
                    type: integer
                    default: 0
                  maxUnavailable:
                    description: How far a pool may fall below its replicas during a rollout.
                    maximum: 1000
                    minimum: 0
                    type: integer
                    default: 1
                  drainTimeout:
                    description: How long a leaving engine or router may take to finish its requests.
                    maxLength: 32
                    pattern: ^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time above 0 as 90s, 10m or 1h30m
                      rule: self.matches(r'^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$')
                    default: 10m
                  allowDowntime:
                    description: Whether a rollout may stop the last serving engine. Otherwise its replacement
                      starts first, whatever maxSurge says, and waits for a spare GPU.
                    type: boolean
                    default: false
                  paused:
                    description: Keep outdated engines running. Scaling and healing go on, at the last
                      revision that served.
                    type: boolean
                    default: false
                type: object
                x-kubernetes-validations:
                - message: maxSurge and maxUnavailable cannot both be 0
                  rule: self.maxSurge > 0 || self.maxUnavailable > 0
                description: How engines are replaced and removed.
                default:
                  maxSurge: 0
                  maxUnavailable: 1
                  drainTimeout: 10m
                  allowDowntime: false
                  paused: false
              precheck:
                properties:
                  policy:
                    description: enforce keeps engines off nodes that fail, warn only reports, and skip
                      checks nothing.
                    enum:
                    - enforce
                    - warn
                    - skip
                    type: string
                    default: enforce
                  failOn:
                    description: Checks whose WARN bars a node, as any FAIL does.
                    items:
                      enum:
                      - accelerator_driver
                      - kernel
                      - memory_shm
                      - host_memory
                      - cuda_compatibility
                      - kv_transfer
                      - bandwidth
                      type: string
                    maxItems: 16
                    type: array
                    default:
                    - accelerator_driver
                  timeout:
                    description: How long one check of a node may take, including the pull of the engine's
                      image.
                    maxLength: 32
                    pattern: ^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$
                    type: string
                    x-kubernetes-validations:
                    - message: write a time above 0 as 90s, 10m or 1h30m
                      rule: self.matches(r'^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$')
                    default: 20m
                  config:
                    description: epd-precheck configuration, which overrides the thresholds derived from
                      this spec.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: How nodes are checked before they get an engine.
                default:
                  policy: enforce
                  failOn:
                  - accelerator_driver
                  timeout: 20m
            required:
            - model
            - pools
            type: object
            x-kubernetes-validations:
            - message: kvTransfer.connector cannot be none with prefill or decode pools
              rule: '!has(self.kvTransfer.connector) || self.kvTransfer.connector != ''none'' || self.pools.all(pool,
                pool.role == ''combined'')'
            - message: rdmaResource has no use when connector is none and no pool spans nodes
              rule: '!has(self.kvTransfer.rdmaResource) || !has(self.kvTransfer.connector) || self.kvTransfer.connector
                != ''none'' || self.pools.exists(p, p.nodes > 1)'
            - message: the pools need more GPUs at their smallest than maxGpus allows; lower replicas
                or autoscale.min, or raise maxGpus
              optionalOldSelf: true
              rule: 'oldSelf.hasValue() && (has(self.pools) ? has(oldSelf.value().pools) && oldSelf.value().pools
                == self.pools : !has(oldSelf.value().pools)) && (has(self.maxGpus) ? has(oldSelf.value().maxGpus)
                && oldSelf.value().maxGpus == self.maxGpus : !has(oldSelf.value().maxGpus)) || (!has(self.maxGpus)
                || self.maxGpus >= self.pools.map(p, p.nodes * (has(p.autoscale) ? p.autoscale.min : has(p.scaledBy)
                ? 0 : p.replicas) * (has(p.gpus) ? p.gpus : 1)).sum())'
            description: What to serve, and on which engines.
          status:
            properties:
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
              url:
                type: string
                description: The endpoint's address inside the Kubernetes cluster. OpenAI clients add
                  /v1.
              servedName:
                type: string
                description: The name that clients send as `model` now. It is absent while no router is
                  ready.
              adapters:
                description: The adapters that its engines are meant to have now, which lag the spec's
                  in a rollout.
                items:
                  type: string
                type: array
              engines:
                type: string
                description: Routable engines out of those asked for, such as 3/4.
              upToDate:
                type: integer
                description: How many engines are at the revision asked for.
              engineDetails:
                description: 'A line for each engine, for people to read: its state, node, duty, revision
                  and load. At most 32 are shown, those in trouble before others. The load is refreshed
                  every 30 s.'
                items:
                  type: string
                type: array
              kvTransfer:
                type: string
                description: How KV moves between engines, and whether it may fall back to TCP.
              transferSpeed:
                type: string
                description: The speed of recent hand-offs, as the routers see it.
              cacheHits:
                type: string
                description: Where the engines have found prompt tokens since they started, as shares
                  of all that they looked up, such as "41% GPU, 32% CPU tier, 9% hand-offs".
              lastScaling:
                properties:
                  at:
                    description: When the change was made.
                    format: date-time
                    type: string
                  change:
                    description: Which pools went from what size to what.
                    type: string
                  reason:
                    description: Why the change was made.
                    type: string
                  reserve:
                    type: number
                    description: The spare engines that the autoscaler has learnt to keep, as a factor
                      of the square root of the demand. A restarted operator goes on from it.
                required:
                - at
                - change
                - reason
                type: object
                description: The last change by the autoscaler, a schedule or an outside scaler.
              pools:
                description: Engine counts for each pool.
                items:
                  properties:
                    name:
                      description: The pool's name.
                      type: string
                    revision:
                      description: The revision that the spec asks for. It is empty for a pool that is
                        being removed.
                      type: string
                    desired:
                      description: Engines asked for, by the spec, the autoscaler or an outside scaler.
                      type: integer
                    sizedBy:
                      type: string
                      description: What a schedule or an outside scaler asks for now, and whether maxGpus
                        allows it.
                    startReplicas:
                      type: integer
                      description: The value of `replicas` with which a scaled pool began. Later edits
                        have no effect.
                    ready:
                      description: Engines that pass their readiness probe and are not leaving.
                      type: integer
                    routable:
                      description: Engines to which every router sends requests.
                      type: integer
                    draining:
                      description: Engines that are finishing their requests before they go.
                      type: integer
                    updated:
                      description: Engines at the revision asked for.
                      type: integer
                    duties:
                      type: string
                      description: How a combined pool's engines are divided now, such as "2 prefill,
                        6 decode".
                  required:
                  - name
                  - desired
                  - ready
                  - routable
                  - draining
                  - updated
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              nodes:
                description: Precheck results for each node that was needed.
                items:
                  properties:
                    name:
                      description: The node's name.
                      type: string
                    pools:
                      description: The pools that this result applies to.
                      items:
                        type: string
                      type: array
                    admitted:
                      description: Whether those pools' new engines may be scheduled here.
                      type: boolean
                    findings:
                      description: The checks that warned or failed.
                      items:
                        properties:
                          check:
                            description: The check's name.
                            type: string
                          status:
                            description: The result, which is WARN or FAIL.
                            type: string
                          value:
                            description: What was found.
                            type: string
                          threshold:
                            description: What was needed.
                            type: string
                          fix:
                            description: What to do.
                            type: string
                        required:
                        - check
                        - status
                        type: object
                      type: array
                    errorReason:
                      type: string
                      description: 'Why the Job gave no result: CheckCrashed, CheckTimedOut or CheckUnschedulable.'
                    error:
                      type: string
                      description: The details of that error.
                    attempts:
                      description: How many Jobs in a row it took, or have failed so far.
                      type: integer
                    job:
                      description: The Job whose log holds the full report.
                      type: string
                    checkedAt:
                      description: When that Job ended.
                      format: date-time
                      type: string
                    bootId:
                      description: The node's boot that was checked.
                      type: string
                    setup:
                      description: A hash of the image and configuration that were checked.
                      type: string
                    run:
                      description: The value of the elasticpd.dev/recheck annotation at the time.
                      type: string
                    driverFacts:
                      type: string
                      description: What the driver reported in this boot, for later checks that hold no
                        GPU.
                  required:
                  - name
                  - job
                  - checkedAt
                  - bootId
                  - setup
                  type: object
                type: array
              conditions:
                description: The cluster's state. Ready means that a request sent now is answered.
                items:
                  properties:
                    type:
                      description: One of Accepted, ModelReady, PrecheckPassed, EnginesReady, RouterReady,
                        Progressing, Degraded, SLOMet or Ready.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one word.
                      type: string
                    message:
                      description: What is wrong, if anything, and what to do.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            description: What the operator observes.
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63 && self.metadata.name.matches('^[a-z][-a-z0-9]*$')
          message: metadata.name names a Service, so it must start with a letter, hold no dot and have
            at most 63 characters
