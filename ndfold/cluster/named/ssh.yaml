# Machines that SSH reaches without a password, each with this ndfold and the data at the same path.
# The scheduler runs on the first, and workers on all. Dask's traffic uses TLS, with a certificate made
# for this cluster alone. The dashboard stays on loopback, and client.dashboard_link is a tunnel to it.
kind: ssh
hosts: []  # such as [node1, node2]; ~/.ssh/config and ~/.ssh/known_hosts apply
remote_python:  # by default, the path of this Python
threads_per_worker: 2
workers_per_host:  # by default, enough to use each core
memory_limit:  # of each worker; by default, its share of the host's
security: true
