from apir.formats.address import TOKEN_VARIABLE as TOKEN_VARIABLE  # MOVED
from apir.formats.address import Address as Address  # MOVED
from apir.formats.address import read_token as read_token  # MOVED
