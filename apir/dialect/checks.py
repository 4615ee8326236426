from apir.dialect.value_checks import SKIPPING_CHECKS as SKIPPING_CHECKS  # MOVED
from apir.dialect.value_checks import Condition as Condition  # MOVED
from apir.dialect.value_checks import Named as Named  # MOVED
from apir.dialect.value_checks import condition_of as condition_of  # MOVED
from apir.dialect.value_checks import is_unknown as is_unknown  # MOVED
from apir.dialect.value_checks import may_check as may_check  # MOVED
from apir.dialect.value_checks import restore_skipped_check as restore_skipped_check  # MOVED
from apir.dialect.value_checks import waits_for_device as waits_for_device  # MOVED
