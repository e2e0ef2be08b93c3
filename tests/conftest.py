import os

# The tests run side by side, so threads would only wait for each other. A test of threads asks for them by number.
os.environ.setdefault("CUTAWAY_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
