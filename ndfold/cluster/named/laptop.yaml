# Two worker processes that share this machine's cores and leave most of its memory alone.
# Everything listens on 127.0.0.1 only.
kind: local
n_workers: 2
memory_limit: 1GiB  # of each worker
