# A worker for each GPU of this machine, through dask-cuda's LocalCUDACluster.
# Everything listens on 127.0.0.1 only.
kind: gpu
CUDA_VISIBLE_DEVICES:  # such as [0, 1]; by default, all
threads_per_worker: 1
