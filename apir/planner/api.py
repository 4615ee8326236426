from apir.driver.api import plan as plan  # MOVED
