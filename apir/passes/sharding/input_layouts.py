from apir.passes.sharding.annotations import batch_layouts as batch_layouts  # MOVED
from apir.passes.sharding.annotations import with_sequence as with_sequence  # MOVED
from apir.passes.sharding.microbatches import MICROBATCHES_PER_STAGE as MICROBATCHES_PER_STAGE  # MOVED
