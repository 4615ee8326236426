from apir.ir.pass_manager import Observer as Observer  # MOVED
from apir.ir.pass_manager import Pass as Pass  # MOVED
from apir.ir.pass_manager import Pipeline as Pipeline  # MOVED
