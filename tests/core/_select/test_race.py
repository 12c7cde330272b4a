from xpu_core._select.race import Race


class Scripted:
    """A stand-in for a round of autotuning, whose configs give these timings in turn."""

    timer = ""

    def __init__(self, *timings):
        self.timings = [list(each) for each in timings]

    def time_for(self, index, duration_ms):
        return self.timings[index].pop(0)


def steady(time_ms):
    return [time_ms, time_ms * 0.99, time_ms * 1.01]


def test_a_disturbed_timing_is_repeated_and_only_a_long_one_wins():
    round_ = Scripted(
        [[9.0, 5.0, 12.0], steady(1.0), steady(1.3)],  # looks slow while builds run
        [steady(1.2), steady(1.5)],  # leads once the first has had its long timing
        [steady(3.0)],
    )
    race = Race(round_)
    for index in range(3):
        race.enter(index, during_builds=True)
    assert [timing[0] for timing in race.finish().values()] == [1.3, 1.5, 3.0]
    assert round_.timings == [[], [], []]
