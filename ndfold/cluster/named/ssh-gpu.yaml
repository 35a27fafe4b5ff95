# A worker for each GPU of several machines, which need dask-cuda and CuPy. Otherwise as ssh.yaml.
kind: ssh-gpu
hosts: []  # such as [gpu1, gpu2]; the scheduler runs on the first
remote_python:  # by default, the path of this Python
threads_per_worker: 1
security: true
