from apir.dialect.rng import FILL_METHODS as FILL_METHODS  # MOVED
from apir.dialect.rng import Draw as Draw  # MOVED
from apir.dialect.rng import Fill as Fill  # MOVED
from apir.dialect.rng import RandomCall as RandomCall  # MOVED
