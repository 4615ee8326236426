from apir.materialize import Initialization as Initialization  # MOVED
from apir.materialize import awaits_values as awaits_values  # MOVED
from apir.materialize import fill_at_placement as fill_at_placement  # MOVED
from apir.materialize import parking_types as parking_types  # MOVED
from apir.materialize import submit as submit  # MOVED
