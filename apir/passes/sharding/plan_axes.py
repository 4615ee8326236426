from apir.passes.sharding.annotations import ROLES as ROLES  # MOVED
