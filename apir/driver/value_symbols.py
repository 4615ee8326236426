"""Compiling with symbols for the numbers that a model reads from its inputs, and without them where that fails."""

from __future__ import annotations

from apir.comm import World
from apir.driver.dynamism import Compile, ranks_agree
from apir.driver.program import Program
from apir.frontend.history import History
from apir.frontend.tracing.dynamic_shapes import DynamicShapes
from apir.ir.sizes import NeedsValue

MAX_FAILURES = 2
"""One may be an accident of the value, such as a length that is the padded one."""


def with_symbols_for_values(build: Compile, history: History, world: World, given: DynamicShapes | None) -> Program:
    """`given` has the symbols for the shapes of the inputs. What goes wrong with those is left to the caller."""
    failures, with_inputs = history.failures, given is not None
    history.static_for_now = {site for site, _ in failures if failures[site, with_inputs] >= MAX_FAILURES}
    while True:
        history.symbols, history.symbol_sites, program = None, {}, None
        try:
            program = build(given)
        except Exception:
            if not history.symbol_sites:
                raise
        symbols, sites = history.symbols, history.symbol_sites
        if program is not None and not sites:
            return program
        blamed = {sites[name] for name in symbols.needed & sites.keys()}
        if given is not None and not blamed and symbols.needed:
            if program is None:
                raise NeedsValue("the size of an input is needed as a number")
            return program
        if not ranks_agree(world, symbols, program is not None):
            blamed = set(sites.values())
        elif program is not None and not blamed:
            for site in sites.values():
                failures[site, with_inputs] = 0
            return program
        history.static_for_now |= (blamed := blamed or set(sites.values()))
        too_small = {sites.get(symbol.name) for symbol in symbols.table.too_small}
        failures.update((site, with_inputs) for site in blamed - too_small)
        if given is not None:
            given.restart()
