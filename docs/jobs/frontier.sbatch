#!/bin/bash
# An example for Frontier. It has NOT been run there: check it against the site's documentation.
#
# The paper's weak scaling on 1, 4, 16, 64 and 256 GPUs, which at 4 ranks a node is up to 64 nodes.
# Two more ranks are the scheduler and the client. ROCm shows each of a node's four MI250X as two
# devices; to use all eight, run 8 ranks a node with --cpus-per-task=7.
#
# We estimate half an hour: 5 minutes of arithmetic at the paper's rate, and a minute to draw the
# operands of each of 15 runs and 5 error checks. Up to 91 nodes may ask for 2 hours.
#
#SBATCH --account=YOUR_PROJECT
#SBATCH --job-name=dask-gemm-mp
#SBATCH --nodes=65
#SBATCH --constraint=nvme
#SBATCH --time=01:30:00

set -eo pipefail

# CuPy 14 needs ROCm 7, and cpe/26.03 has GPU-aware MPI for it. Neither is the default, so Cray's
# libraries must go first on the path. OLCF's own guide was last tested with CuPy 13.
module load PrgEnv-gnu cpe/26.03 rocm/7.0.2 craype-accel-amd-gfx90a
export LD_LIBRARY_PATH=$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH
export ROCM_HOME=$ROCM_PATH
# CuPy compiles kernels as it runs. Keep them on scratch, and not in the home directory.
export CUPY_CACHE_DIR=$MEMBERWORK/$SLURM_JOB_ACCOUNT/cupy-cache

# A conda environment with dask-gemm-mp[mpi,plot], built under the lines above. Only then does cc link
# mpi4py to Cray's GPU transport library, without which a GPU-aware job stops at once.
#   MPICC="cc -shared" pip install --no-cache-dir --no-binary=mpi4py mpi4py
#   CUPY_INSTALL_USE_HIP=1 HCC_AMDGPU_TARGET=gfx90a CC=gcc CXX=g++ \
#       pip install --no-binary=cupy "cupy>=14"
#   conda pack --output "$MEMBERWORK/YOUR_PROJECT/dask-gemm-mp-env.tar.gz"
#
# Hundreds of ranks that import it from a shared file system take minutes, so each node gets a copy
# on its own drive. If sbcast fails, `set -e` ends the job before a partial copy is used.
environment=/mnt/bb/$USER/dask-gemm-mp-env
on_each_node=(srun --nodes="$SLURM_NNODES" --ntasks-per-node=1)
sbcast --force "$MEMBERWORK/$SLURM_JOB_ACCOUNT/dask-gemm-mp-env.tar.gz" "$environment.tar.gz"
"${on_each_node[@]}" mkdir -p "$environment"
"${on_each_node[@]}" tar -xzf "$environment.tar.gz" -C "$environment"
source "$environment/bin/activate"
"${on_each_node[@]}" conda-unpack

export OMP_NUM_THREADS=1
export MALLOC_ARENA_MAX=1
# Tiles go from GPU to GPU. Below, srun gives each rank the GPU that is nearest to its cores.
export MPICH_GPU_SUPPORT_ENABLED=1

# Packed in blocks, a rank's 14 cores are one NUMA domain, by which Cray MPICH picks its network
# card. hsn0 carries only Dask's own messages. Submit from a folder that compute nodes can write to.
srun --ntasks=258 --ntasks-per-node=4 --cpus-per-task=14 --distribution=block:block \
    --gpus-per-task=1 --gpu-bind=closest --kill-on-bad-exit \
    dask-gemm-mp bench --mpi --interface hsn0 --device gpu \
    --scaling weak --size 40% --chunks 2048 --with-c --repeat 3 \
    --json "weak-$SLURM_JOB_ID.json" --plot "weak-$SLURM_JOB_ID.png"
