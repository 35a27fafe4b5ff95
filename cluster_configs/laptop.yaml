# Keywords for distributed.LocalCluster: two worker processes on this machine.
n_workers: 2
threads_per_worker: 1
memory_limit: 1GiB  # for each worker

# A scheduler runs any code sent to it, and the dashboard has no login, so listen on loopback only.
# Port 0 takes any free port.
host: 127.0.0.1
dashboard_address: 127.0.0.1:0
worker_dashboard_address: 127.0.0.1:0
