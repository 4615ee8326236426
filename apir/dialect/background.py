from apir.dialect.collectives import AllGatherStart as AllGatherStart  # MOVED
from apir.dialect.collectives import AllReduceStart as AllReduceStart  # MOVED
from apir.dialect.collectives import ReduceScatterStart as ReduceScatterStart  # MOVED
from apir.dialect.collectives import Start as Start  # MOVED
from apir.dialect.collectives import Wait as Wait  # MOVED
from apir.dialect.collectives import attrs_for_some as attrs_for_some  # MOVED
