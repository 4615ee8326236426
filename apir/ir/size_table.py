from apir.ir.sizes import SizeTable as SizeTable  # MOVED
