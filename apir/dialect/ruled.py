from apir.dialect.base import LAYOUT as LAYOUT  # MOVED
from apir.dialect.base import Key as Key  # MOVED
from apir.dialect.base import RuledOp as RuledOp  # MOVED
from apir.dialect.base import forget_signatures as forget_signatures  # MOVED
from apir.dialect.base import reduced_dims as reduced_dims  # MOVED
from apir.dialect.base import without_layout as without_layout  # MOVED
