from apir.frontend.speculative import SpeculativeTrace as Sketch  # noqa: F401  # MOVED
from apir.frontend.speculative import speculative_traces as sketches  # noqa: F401  # MOVED
