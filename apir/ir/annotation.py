from apir.ir.dims import axis_names as axis_names  # MOVED
from apir.ir.dims import layout_from_axes as layout_from_axes  # MOVED
