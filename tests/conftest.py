import os

# Tests, and the processes that they start, leave the user's cache alone.
os.environ["APIR_CACHE_DIR"] = "off"
