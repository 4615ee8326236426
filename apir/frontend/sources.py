from apir.frontend.user_code import is_user_file  # noqa: F401  # MOVED
