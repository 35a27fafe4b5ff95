# Workers as SLURM jobs, through dask-jobqueue. The scheduler runs here, on the login node.
# Dask's traffic uses TLS, with a certificate made for this cluster alone. The dashboard stays on
# loopback: ssh -L 8787:127.0.0.1:8787 LOGIN_NODE
# Your own settings for dask-jobqueue, under jobqueue.slurm in Dask's config, replace the values here.
kind: slurm
n_workers: 4
cores: 8  # of each job
memory: 16GiB  # of each job
processes: 2  # workers in each job
walltime: "01:00:00"
queue:
account:
interface:  # such as ib0
job_script_prologue: []  # shell lines, such as "module load python"
shared_temp_directory: "~"  # where jobs read the certificate, from files that only you can read
dashboard_address: 127.0.0.1:8787
security: true
start_timeout: 1 hour  # for the first job to leave the queue
