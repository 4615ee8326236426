from apir.ir.patterns import Pattern as Pattern  # MOVED
from apir.ir.patterns import PatternPass as PatternPass  # MOVED
from apir.ir.patterns import Replacement as Replacement  # MOVED
from apir.ir.patterns import apply_patterns as apply_patterns  # MOVED
from apir.ir.patterns import pattern as pattern  # MOVED
