from apir.formats.cache_folder import location as location  # MOVED
