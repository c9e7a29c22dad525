# Generated from core/epd_core/resource by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceendpoints.elasticpd.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: elasticpd.dev
  scope: Namespaced
  names:
    kind: InferenceEndpoint
    plural: inferenceendpoints
    singular: inferenceendpoint
    shortNames:
    - ie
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
    - name: Models
      type: string
      jsonPath: .status.serving
    - name: Health
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].reason
    - name: Progress
      type: string
      jsonPath: .status.conditions[?(@.type=="Progressing")].reason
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
        description: One address and one set of keys for the models of several InferenceClusters.
        required:
        - spec
        properties:
          spec:
            properties:
              models:
                description: The models that clients can ask for. Changing these restarts nothing.
                items:
                  properties:
                    name:
                      description: The name that clients send as `model`. It reaches a cluster's adapter
                        of that name, or else the cluster's model, whatever that is called.
                      maxLength: 256
                      pattern: ^\S+$
                      type: string
                    clusters:
                      description: The clusters that serve it. Their adapters are served too, under their
                        own names.
                      items:
                        properties:
                          name:
                            description: The name of an InferenceCluster in the endpoint's namespace.
                            maxLength: 63
                            pattern: ^[a-z][-a-z0-9]*$
                            type: string
                          weight:
                            description: The cluster's share of the model's conversations. With 0 it gets
                              none, even while the others are down, and only answers for the responses
                              that it has stored.
                            maximum: 1000000
                            minimum: 0
                            type: integer
                            default: 1
                        required:
                        - name
                        type: object
                      maxItems: 16
                      minItems: 1
                      type: array
                      x-kubernetes-list-map-keys:
                      - name
                      x-kubernetes-list-type: map
                  required:
                  - name
                  - clusters
                  type: object
                  x-kubernetes-validations:
                  - message: every weight is 0, so nothing would serve the model; raise one, or remove
                      it
                    rule: self.clusters.exists(c, c.weight > 0)
                maxItems: 128
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              tenants:
                description: Who may send requests, and what each may have. The clusters share engine
                  time by it.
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
                      description: The tenant's API keys, one a line. While the Secret is missing, the
                        tenant has none.
                    weight:
                      description: Tenants of one priority that compete share engine time in this proportion.
                      maximum: 1000
                      minimum: 1
                      type: integer
                      default: 1
                    priority:
                      description: The tenant's class. A lower number goes first, and may pause the streams
                        of a higher.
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
                      description: The most requests that wait or run, over all routers. Defaults to no
                        limit.
                    isolateCache:
                      description: Whether the tenant's prompts are cached apart, so that no other can
                        tell what it sent.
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
                description: API keys that clients may send, one a line. Without these or tenants, a client's
                  own key is passed on to the cluster.
              replicas:
                description: How many routers to run. They spread over nodes where they can.
                maximum: 32
                minimum: 1
                type: integer
                default: 2
              drainTimeout:
                description: How long a leaving router may take to finish its requests.
                maxLength: 32
                pattern: ^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$
                type: string
                x-kubernetes-validations:
                - message: write a time above 0 as 90s, 10m or 1h30m
                  rule: self.matches(r'^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$')
                default: 10m
              requestLog:
                description: Whether routers write each request's timing and cluster, never its prompt,
                  to standard output as JSON.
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
                description: A pod template that is merged over each router pod. The container is named
                  `router`.
                type: object
                x-kubernetes-preserve-unknown-fields: true
            required:
            - models
            type: object
            description: Which clusters serve each model, and to whom.
          status:
            properties:
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
              url:
                type: string
                description: The endpoint's address inside the Kubernetes cluster. OpenAI clients add
                  /v1.
              serving:
                type: string
                description: Models that are answered out of those asked for, such as 2/3.
              models:
                description: The state of each model's clusters.
                items:
                  properties:
                    name:
                      description: The name that clients send as `model`.
                      type: string
                    clusters:
                      description: Where its requests go.
                      items:
                        properties:
                          name:
                            description: The cluster's name.
                            type: string
                          weight:
                            description: The weight that the routers are given.
                            type: integer
                          state:
                            description: Serving, ScaledToZero, or the reason why requests pass it over.
                            type: string
                        required:
                        - name
                        - weight
                        - state
                        type: object
                      type: array
                    adapters:
                      description: The adapters that are served with it.
                      items:
                        type: string
                      type: array
                  required:
                  - name
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              conditions:
                description: The endpoint's state. Ready means that a request for any of its models is
                  answered.
                items:
                  properties:
                    type:
                      description: One of Accepted, RouterReady, Progressing, Degraded or Ready.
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
