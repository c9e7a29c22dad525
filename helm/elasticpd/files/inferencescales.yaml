# Generated from core/epd_core/resource by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencescales.elasticpd.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: elasticpd.dev
  scope: Namespaced
  names:
    kind: InferenceScale
    plural: inferencescales
    singular: inferencescale
    shortNames:
    - isc
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Current
      type: integer
      jsonPath: .status.replicas
    - name: Ready
      type: integer
      jsonPath: .status.ready
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
    schema:
      openAPIV3Schema:
        type: object
        description: 'The size of a pool with `scaledBy: external`, for kubectl scale, an HPA or KEDA.
          The operator creates it, named after the cluster and the pool.'
        required:
        - spec
        properties:
          spec:
            properties:
              replicas:
                description: How many engines the pool should have.
                maximum: 1000
                minimum: 0
                type: integer
            required:
            - replicas
            type: object
            description: The size that is asked for.
          status:
            properties:
              replicas:
                description: Engines that exist and are not leaving, also those that still load.
                type: integer
              ready:
                description: Engines to which every router sends requests.
                type: integer
              selector:
                description: The label selector of those engines' pods, for an HPA. It leaves out a group's
                  followers.
                type: string
              message:
                description: Why the pool has another size than the one asked for.
                type: string
            type: object
            description: What the operator observes.
