"""Symbolic sizes agree with numbers."""

import operator
import random

import pytest

import apir
from apir.ir.sizes import NeedsValue, SizeTable, common_factor, divides, hint, value_of


def symbols(*hints):
    table = SizeTable()
    return table, [table.add_symbol(name, value) for name, value in zip("abc", hints)]


def expression(generator, depth):
    if not depth:
        choice = generator.choice([0, 1, 0, 1, 2, 3, 4, 6])
        return lambda sizes: sizes[choice] if choice < 2 else choice
    left, right = expression(generator, depth - 1), expression(generator, generator.randrange(depth))
    compute = generator.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    return lambda sizes: compute(left(sizes), right(sizes))


def test_arithmetic_and_comparisons_hold_wherever_the_conditions_do():
    compared = 0
    for seed in range(400):
        generator, (table, sizes) = random.Random(seed), symbols(7, 12)
        left, right = expression(generator, 3), expression(generator, 2)

        def facts(sizes, left=left, right=right):
            return left(sizes), left(sizes) < right(sizes), left(sizes) == 1, bool(right(sizes))

        try:
            facts([7, 12])
        except ZeroDivisionError:
            continue
        size, *answers = facts(sizes)
        for numbers in [[7, 12], *([generator.randrange(2, 20) for _ in sizes] for _ in range(8))]:
            try:
                expected = facts(numbers)
            except ZeroDivisionError:
                continue
            if (values := table.solve([(sizes, numbers)])) is not None:
                assert (value_of(size, values), *answers) == expected, (seed, numbers)
                compared += 1
    assert compared > 2000


def test_division_is_exact_only_where_it_always_is():
    table, (a, b) = symbols(8, 4)
    assert (a * b - b) // (a - 1) == b
    assert divides(4, 8 * a) and not divides(2, a) and not divides(b, a)
    assert common_factor(6 * a * b, 4 * a * a) == 2 * a
    assert ((a + 1) // 2 + 1) // 2 == (a - 1) // 4 + 1
    assert hint((a + 1) // 2) == 4 and not table.conditions


def test_a_symbol_never_passes_for_its_example():
    table, (a,) = symbols(8)
    for use in (int, float, range, lambda size: size / 2, lambda size: size * 0.5, lambda size: [0] * size):
        with pytest.raises(NeedsValue):
            use(a)
    assert a != 8 and table.needed == a.symbols


@pytest.mark.parametrize(
    ("sizes", "shape", "problem"),
    [
        ("$n = 4", "$m", "not declared"),
        ("$n = 1", "$n", "at least 2"),
        ("$n = 4, $n = 5", "$n", "already"),
        ("$n = 4 where $n <= 3", "$n", "holds for their example"),
        ("$n = 4", "($n - 9)", "negative"),
        ("$n = 4", "($n floordiv 0)", "divisor"),
        ("$n = 4", "($n * $n)", "must give each value"),
        ("$n = 4", "(" * 40 + "$n" + ")" * 40, "nest"),
        ("$n = 4, $m = 3", "(" + "*".join(["($n + $m + 1)"] * 30) + ")", "characters"),
    ],
)
def test_bad_text_is_refused(sizes, shape, problem):
    with pytest.raises(apir.Error, match=problem):
        apir.parse(f"sizes {sizes}\nfunc @f(%x: f32[{shape}]) {{}}")
