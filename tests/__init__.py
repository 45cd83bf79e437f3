import os

# After each of the interpreter's small products, OpenBLAS's other threads would spin on the other workers' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
