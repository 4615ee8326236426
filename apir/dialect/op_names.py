from apir.dialect.schema import find_op as find_op  # MOVED
from apir.dialect.schema import overloads as overloads  # MOVED
