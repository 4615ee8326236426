import numpy as np

from apir.schedule.balance import balance_stages


def test_stages_get_even_loads():
    assert balance_stages(np.array([4, 1, 1, 1, 1, 4]), np.zeros(7), range(3)) == [0, 1, 5, 6]


def test_a_cut_avoids_a_high_toll():
    assert balance_stages(np.ones(4), np.array([0, 1, 9, 0, 0]), range(2)) == [0, 3, 4]


def test_a_stage_stays_empty_only_if_it_may():
    loads, tolls = np.ones(2), np.array([0, 9, 0])
    assert balance_stages(loads, tolls, range(2)) == [0, 0, 2]
    assert balance_stages(loads, tolls, range(2), allow_empty=False) == [0, 1, 2]


def test_what_is_placed_outweighs_balance():
    misplaced = [np.zeros(4), np.array([0, 0, 1, 0])]
    assert balance_stages(np.ones(4), np.zeros(5), range(2), misplaced=misplaced) == [0, 3, 4]
