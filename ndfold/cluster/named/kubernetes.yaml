# Pods, through the Dask operator, which must be installed. The scheduler is a ClusterIP service with
# no TLS: it has no address outside Kubernetes, but any pod can reach it unless a NetworkPolicy forbids.
# The dashboard stays on the pod's loopback. From outside, both are reached through port-forwards.
kind: kubernetes
image:  # one with this release of ndfold
name:  # by default a new one. One that is in use is an error
namespace:  # by default, that of the current context
n_workers: 4
threads_per_worker: 2
memory_limit: 4GiB
resources:  # of each pod
  requests: {cpu: "2", memory: 4Gi}
  limits: {memory: 4Gi}
start_timeout: 10 minutes
