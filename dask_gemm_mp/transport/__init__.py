"""How the processes of a cluster talk: Dask's comm backends ``tcp-auth://`` and ``mpi://``."""
