"""Sweeps: many runs from one file, on this machine or under Slurm. Only their trials start MPI or a JAX back end."""
