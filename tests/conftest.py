import os

# Test processes share the cores, where idle BLAS threads would spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
