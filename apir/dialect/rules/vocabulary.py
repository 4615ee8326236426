from apir.dialect.rules.embedding import local_index as local_index  # MOVED
