from apir.analysis.layers import SHORTEST_PERIOD, Repetition, find_repetitions, first_alike


def layer(name, length):
    return [(name, index % 7, index == 0) for index in range(length)]


def test_each_stack_of_layers_is_a_run_and_what_lies_between_is_left():
    items = ["embed", *layer("encoder", 30) * 5, "norm", *layer("decoder", 41) * 3, "head"]
    assert find_repetitions(items) == [Repetition(1, 30, 5), Repetition(152, 41, 3)]
    firsts = first_alike(items)
    assert [items[first] for first in firsts] == items and len(set(firsts)) == 3 + 30 + 41


def test_layers_that_take_turns_repeat_as_a_pair():
    assert find_repetitions((layer("local", 30) + layer("global", 30)) * 4) == [Repetition(0, 60, 4)]


def test_a_few_like_ops_are_no_layer():
    assert find_repetitions([]) == find_repetitions("ab" * 3) == []
    (run,) = find_repetitions("abc" * 40)
    assert run.period >= SHORTEST_PERIOD and run.period % 6 == 0
