from apir.ir.graph import UNKNOWN as UNKNOWN  # MOVED
from apir.ir.graph import Location as Location  # MOVED
