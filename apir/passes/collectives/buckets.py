from apir.passes.buckets import BUCKETS_PER_MODEL as BUCKETS_PER_MODEL  # MOVED
from apir.passes.buckets import DEFAULT_BUCKET_MB as DEFAULT_BUCKET_MB  # MOVED
from apir.passes.buckets import bucket_bytes as bucket_bytes  # MOVED
from apir.passes.buckets import fill_buckets as fill_buckets  # MOVED
