from apir.dialect.base import NativeOp as NativeOp  # MOVED
